#include "ops/p2p/internode.hpp"

#include "ops/one_sided/kernels.hpp"

namespace peerheap::ops {
namespace {

using kernel::CallHeader;

// No call within a machine has it, and all calls between machines do.
constexpr std::uint64_t the_network = ~std::uint64_t{0};

std::size_t room_for(const p2p::Descriptor& message) { return round_up(sizeof(CallHeader) + message.bytes, 256); }

exec::Schedule plan_inter_node(const detail::Context& context, std::span<const InterNodeMessage> messages,
                               std::byte* room) {
  exec::Schedule schedule(exec::Ordering::stream);
  std::vector<kernel::PeerTransfer> peer_transfers;
  std::vector<nccl::Transfer> transfers;
  for (const InterNodeMessage& message : messages) {
    auto* header = reinterpret_cast<CallHeader*>(room);
    kernel::PeerTransfer transfer{p2p::pack_message(message), message.sends ? header : nullptr,
                                  message.sends ? nullptr : header, static_cast<std::uint16_t>(message.rank)};
    for (kernel::PeerTransfer& earlier : peer_transfers) {
      if (earlier.peer != transfer.peer || (earlier.out != nullptr) != message.sends) continue;
      earlier.last = false;
      ++transfer.earlier;
    }
    peer_transfers.push_back(transfer);
    transfers.push_back({message.rank, room, sizeof(CallHeader) + message.bytes, message.sends});
    if (message.sends && message.bytes != 0) schedule.add(exec::Copy{header + 1, message.data, message.bytes});
    room += room_for(message);
  }
  context.cluster()->messages().cross(schedule, exec::StreamSlot::own, peer_transfers, std::move(transfers));
  for (std::size_t index = 0; index < messages.size(); ++index) {
    const p2p::Descriptor& message = messages[index];
    if (message.sends || message.bytes == 0) continue;
    const int blocks = context.copy_blocks(message.bytes);
    const kernel::Transfer::Args args{
        .comm = context.workspace().comm,
        .destination = message.data,
        .source = reinterpret_cast<const std::byte*>(peer_transfers[index].in + 1),
        .bytes = message.bytes,
        .share = round_up(divide_up(message.bytes, static_cast<std::size_t>(blocks)), 128),
        .nan_on_failure = message.floating};
    schedule.add(exec::Launch{kernel::OneSidedKernels::id<kernel::Transfer>(), &args, sizeof(args),
                              exec::Ordering::stream, blocks, kernel::block_threads});
  }
  return schedule;
}

class Both final : public exec::Completion {
 public:
  Both(std::shared_ptr<exec::Completion> first, std::shared_ptr<exec::Completion> second)
      : first_(std::move(first)), second_(std::move(second)) {}

  [[nodiscard]] bool passed() const override { return first_->passed() && second_->passed(); }
  [[nodiscard]] bool captured() const override { return first_->captured(); }

  void hold(const char* operation, StreamRef stream) override {
    first_->hold(operation, stream);
    second_->hold(operation, stream);
    holds = second_->holds.load();
  }

 private:
  std::shared_ptr<exec::Completion> first_;
  std::shared_ptr<exec::Completion> second_;
};

}  // namespace

std::shared_ptr<exec::Completion> post_inter_node(const Invocation& call, std::span<const InterNodeMessage> messages,
                                                  Flow flow) {
  detail::Context& context = call.context();
  std::size_t bytes = 0;
  std::vector<int> peers;
  for (const InterNodeMessage& message : messages) {
    bytes += room_for(message);
    peers.push_back(message.rank);
  }
  const std::vector<p2p::Descriptor> descriptors(messages.begin(), messages.end());
  std::shared_ptr<exec::Completion> end;
  context.cluster()->with_message_room(bytes, context.executor().capture_of(call.stream()), [&](std::byte* room) {
    call.connect(context.cluster()->messages(), peers);
    const exec::Schedule schedule = plan_inter_node(context, messages, room);
    exec::TaskSequence sequence{
        {}, {the_network}, flow == Flow::in_stream ? exec::Placement::in_stream : async_placement_for(descriptors)};
    for (const exec::Schedule::Entry& entry : schedule.entries()) sequence.tasks.push_back(entry.task);
    end = context.executor().launch(call.name(), sequence, call.stream());
  });
  return end;
}

std::shared_ptr<exec::Completion> both(std::shared_ptr<exec::Completion> first,
                                       std::shared_ptr<exec::Completion> second) {
  if (!first || !second) return first ? first : second;
  return std::make_shared<Both>(std::move(first), std::move(second));
}

}  // namespace peerheap::ops
