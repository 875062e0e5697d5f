#include "ops/p2p/post.hpp"

#include <algorithm>

#include "base/data_types.hpp"
#include "base/profiler_range.hpp"
#include "ops/common/invocation.hpp"
#include "ops/p2p/internode.hpp"
#include "ops/p2p/request.hpp"

namespace peerheap {
namespace ops {
namespace {

using p2p::Descriptor;

/// The checks of one call. An error in a batch names the message.
class Checks {
 public:
  Checks(const Invocation& call, bool numbered) : call_(call), numbered_(numbered) {}

  /// All of it but where its buffers are.
  Descriptor check(std::size_t index, const P2pOp& op) {
    const std::string prefix = numbered_ ? "message " + std::to_string(index) + "'s " : "";
    const bootstrap::RankMap& rank_map = call_.context().rank_map();
    const int ranks = rank_map.size();
    const bool any = op.peer == any_source && !op.sends;
    if (any && rank_map.machines() > 1)
      call_.refuse(prefix, "peer is any source, and NCCL has no such receive between machines");
    if (!any && (op.peer < 0 || op.peer >= ranks))
      call_.refuse(prefix, "peer ", op.peer, " is out of range for ", ranks, " ranks");
    if (op.tag < 0) call_.refuse(prefix, "tag ", op.tag, " is out of range; tags run from 0 to ", tag_limit - 1);
    const Checked data = call_.check_array((prefix + "array").c_str(), op.data);
    note(index, data, !op.sends);

    const auto [up_to, length, copy_engine] = op.options;
    if (length != nullptr && !up_to) call_.refuse(prefix, "length is only for a receive with up_to");
    if (copy_engine && up_to) call_.refuse(prefix, "copy_engine needs to know the size, and does not go with up_to");
    if (copy_engine && any) call_.refuse(prefix, "copy_engine needs to know the peer, and does not go with any source");
    const bool intra_node = any || rank_map.is_local(op.peer);
    if (up_to && !intra_node)
      call_.refuse(prefix, "peer is on another machine, and NCCL cannot receive a size that it is not told");
    Checked word{};
    if (length != nullptr) {
      if (bytes_between(nullptr, length) % alignof(std::int64_t) != 0) call_.refuse(prefix, "length is not aligned");
      note(index, word = call_.check_array((prefix + "length").c_str(), {length, 1}), true);
    }

    const int peer = intra_node && !any ? rank_map.local_rank_of(op.peer) : 0;
    const ElementType& element = element_types.at(op.element);
    return {.data = data.data,
            .bytes = data.bytes,
            .slots = nullptr,
            .length = reinterpret_cast<std::int64_t*>(word.data),
            .tag = static_cast<std::uint32_t>(op.tag),
            .layout = op.layout,
            .peer = any ? p2p::any_peer : static_cast<std::uint8_t>(peer),
            .queue = 0,
            .element = op.element,
            .element_bytes = element.bytes,
            .sends = op.sends,
            .up_to = up_to,
            .floating = element.has_nan,
            .by_engine = copy_engine && intra_node && data.bytes > eager_limit};
  }

  void check_together(const std::vector<Descriptor>& messages, std::size_t inter_node) {
    if (inter_node > kernel::peer_transfer_limit)
      call_.refuse("it has ", inter_node, " messages for other machines, and may have ", kernel::peer_transfer_limit);
    const auto large = std::ranges::count_if(messages, &Descriptor::may_be_large);
    if (large > 1 && std::ranges::any_of(messages, &Descriptor::by_engine)) {
      call_.refuse("copy_engine is for a batch's only message of over ", eager_limit, " bytes, and this has ", large);
    }
    check_overlaps();
  }

 private:
  struct Extent {
    std::size_t begin;
    std::size_t end;
    std::size_t index;
    bool written;
  };

  void note(std::size_t index, const Checked& array, bool written) {
    const std::size_t begin = bytes_between(nullptr, array.data);
    if (array.bytes != 0) extents_.push_back({begin, begin + array.bytes, index, written});
  }

  void check_overlaps() {
    std::ranges::sort(extents_, {}, &Extent::begin);
    Extent furthest{};
    Extent furthest_written{};
    for (const Extent& extent : extents_) {
      if (const Extent& other = extent.written ? furthest : furthest_written; extent.begin < other.end) {
        if (other.index == extent.index) call_.refuse("a receive's length lies within its array");
        call_.refuse("messages ", std::min(other.index, extent.index), " and ", std::max(other.index, extent.index),
                     " overlap, and a receive needs its memory to itself");
      }
      if (extent.end > furthest.end) furthest = extent;
      if (extent.written) furthest_written = extent;
    }
  }

  const Invocation& call_;
  bool numbered_;
  std::vector<Extent> extents_;
};

}  // namespace

P2pOp::P2pOp(const Send& send)
    : data(send.data),
      peer(send.peer),
      tag(send.tag),
      sends(true),
      options{.copy_engine = send.options.copy_engine},
      element(element_of(data.type())) {}

P2pOp::P2pOp(const Recv& recv)
    : data(recv.data),
      peer(recv.peer),
      tag(recv.tag),
      sends(false),
      options(recv.options),
      element(element_of(data.type())) {}

Request post(const char* operation, Communicator& comm, std::span<const P2pOp> p2p_ops, StreamRef stream, Flow flow) {
  const ProfilerRange range(operation);
  const Invocation call(operation, comm, stream);
  if (p2p_ops.empty()) return {};
  detail::Context& context = call.context();
  Checks checks(call, std::string_view(operation) == "batch");
  std::vector<Descriptor> intra_node;
  std::vector<InterNodeMessage> inter_node;
  const auto state = std::make_shared<detail::RequestState>(detail::RequestState{context.context_ref(), {}});
  const int self = context.rank_map().rank();
  for (const P2pOp& op : p2p_ops) {
    const Descriptor message = checks.check(intra_node.size() + inter_node.size(), op);
    if (flow == Flow::async) {
      state->messages.push_back({message.bytes / message.element_bytes, message.sends ? self : op.peer,
                                 message.element_bytes, intra_node.size(), message.up_to});
    }
    const bool is_local = op.peer == any_source || context.rank_map().is_local(op.peer);
    is_local ? intra_node.push_back(message) : inter_node.push_back({message, op.peer});
  }
  checks.check_together(intra_node, inter_node.size());

  // All that can be refused comes before the first launch.
  context.with_peers([&] { Messenger::of(context).prepare(intra_node, flow, operation); });
  call.record(p2p_ops.front().peer);
  if (!inter_node.empty()) state->end = post_inter_node(call, inter_node, flow);
  if (!intra_node.empty()) {
    state->posted_batch = Messenger::of(context).post(operation, intra_node, stream, flow);
    state->end = both(state->posted_batch, state->end);
  }
  if (flow == Flow::in_stream) call.check_if_complete();
  return detail::make_request(state);
}

}  // namespace ops

using ops::Flow;
using ops::P2pOp;

void connect(Communicator& comm, int peer) {
  const ops::ProfilerRange range("connect");
  const ops::Invocation call("connect", comm, {});
  runtime::check_peer("connect", peer, comm.size());
  if (!call.context().rank_map().is_local(peer)) return;
  call.context().with_peers([&] {
    for (const bool sending : {true, false}) {
      for (std::uint8_t size = 0; size < ops::p2p::size_classes; ++size)
        ops::Messenger::of(call.context())
            .connections()
            .open(call.local_rank_of(peer), sending, static_cast<ops::p2p::SizeClass>(size));
    }
  });
}

void send(Communicator& comm, ConstArrayRef data, int peer, int tag, StreamRef stream, const SendOptions& options) {
  ops::post("send", comm, std::array{P2pOp(Send{data, peer, tag, options})}, stream, Flow::in_stream);
}

void recv(Communicator& comm, ArrayRef data, int peer, int tag, StreamRef stream, const RecvOptions& options) {
  ops::post("recv", comm, std::array{P2pOp(Recv{data, peer, tag, options})}, stream, Flow::in_stream);
}

Request isend(Communicator& comm, ConstArrayRef data, int peer, int tag, StreamRef stream, const SendOptions& options) {
  return ops::post("isend", comm, std::array{P2pOp(Send{data, peer, tag, options})}, stream, Flow::async);
}

Request irecv(Communicator& comm, ArrayRef data, int peer, int tag, StreamRef stream, const RecvOptions& options) {
  return ops::post("irecv", comm, std::array{P2pOp(Recv{data, peer, tag, options})}, stream, Flow::async);
}

Request batch(Communicator& comm, std::span<const Message> messages, StreamRef stream) {
  std::vector<P2pOp> p2p_ops;
  for (const Message& message : messages) std::visit([&](const auto& one) { p2p_ops.emplace_back(one); }, message);
  return ops::post("batch", comm, p2p_ops, stream, Flow::async);
}

}  // namespace peerheap
