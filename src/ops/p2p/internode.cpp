#include "ops/p2p/internode.hpp"

#include "ops/one_sided/kernels.hpp"

namespace peerheap::ops {
namespace {

using protocol::Ticket;

// No call within a machine has it, and all calls between machines do.
constexpr std::uint64_t the_network = ~std::uint64_t{0};

std::size_t room_for(const p2p::Descriptor& message) { return round_up(sizeof(Ticket) + message.bytes, 256); }

exec::Schedule plan_far(const detail::Context& context, std::span<const p2p::Descriptor> messages, std::byte* room) {
  exec::Schedule schedule(exec::Ordering::stream);
  std::vector<protocol::Leg> legs;
  std::vector<nccl::Transfer> transfers;
  for (const p2p::Descriptor& message : messages) {
    auto* ticket = reinterpret_cast<Ticket*>(room);
    protocol::Leg leg{p2p::pack_message(message), message.sends ? ticket : nullptr, message.sends ? nullptr : ticket,
                      message.peer};
    for (protocol::Leg& earlier : legs) {
      if (earlier.peer != leg.peer || (earlier.out != nullptr) != message.sends) continue;
      earlier.last = false;
      ++leg.earlier;
    }
    legs.push_back(leg);
    transfers.push_back({message.peer, room, sizeof(Ticket) + message.bytes, message.sends});
    if (message.sends && message.bytes != 0) schedule.add(exec::Copy{ticket + 1, message.data, message.bytes});
    room += room_for(message);
  }
  context.cluster()->messages().cross(schedule, exec::Track::own, legs, std::move(transfers));
  for (std::size_t index = 0; index < messages.size(); ++index) {
    const p2p::Descriptor& message = messages[index];
    if (message.sends || message.bytes == 0) continue;
    const int blocks = context.copy_blocks(message.bytes);
    const protocol::Transfer::Args args{
        .comm = context.workspace().comm,
        .destination = message.data,
        .source = reinterpret_cast<const std::byte*>(legs[index].in + 1),
        .bytes = message.bytes,
        .share = round_up(divide_up(message.bytes, static_cast<std::size_t>(blocks)), 128),
        .nan_on_failure = message.floating};
    schedule.add(exec::Launch{protocol::OneSidedKernels::id<protocol::Transfer>(), &args, sizeof(args),
                              exec::Ordering::stream, blocks, protocol::block_threads});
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

std::shared_ptr<exec::Completion> post_far(const Invocation& call, std::span<const p2p::Descriptor> messages,
                                           Flow flow) {
  detail::Context& context = call.context();
  std::size_t bytes = 0;
  for (const p2p::Descriptor& message : messages) bytes += room_for(message);
  std::shared_ptr<exec::Completion> end;
  context.cluster()->with_message_room(bytes, context.executor().capture_of(call.stream()), [&](std::byte* room) {
    const exec::Schedule schedule = plan_far(context, messages, room);
    exec::Chain chain{{}, {the_network}, flow == Flow::in_stream ? exec::Placement::in_stream : aside_for(messages)};
    for (const exec::Schedule::Entry& entry : schedule.entries()) chain.tasks.push_back(entry.task);
    end = context.executor().launch(call.name(), chain, call.stream());
  });
  return end;
}

std::shared_ptr<exec::Completion> both(std::shared_ptr<exec::Completion> first,
                                       std::shared_ptr<exec::Completion> second) {
  if (!first || !second) return first ? first : second;
  return std::make_shared<Both>(std::move(first), std::move(second));
}

}  // namespace peerheap::ops
