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
  Descriptor check(std::size_t index, const Posting& posting) {
    const std::string prefix = numbered_ ? text("message ", index, "'s ") : "";
    const bootstrap::Roster& roster = call_.context().roster();
    const int ranks = roster.size();
    const bool any = posting.peer == any_source && !posting.sends;
    if (any && roster.machines() > 1)
      call_.refuse(prefix, "peer is any source, and NCCL has no such receive between machines");
    if (!any && (posting.peer < 0 || posting.peer >= ranks))
      call_.refuse(prefix, "peer ", posting.peer, " is out of range for ", ranks, " ranks");
    if (posting.tag < 0)
      call_.refuse(prefix, "tag ", posting.tag, " is out of range; tags run from 0 to ", tag_limit - 1);
    const Checked data = call_.check_array((prefix + "array").c_str(), posting.data);
    note(index, data, !posting.sends);

    const auto [up_to, length, copy_engine] = posting.options;
    if (length != nullptr && !up_to) call_.refuse(prefix, "length is only for a receive with up_to");
    if (copy_engine && up_to) call_.refuse(prefix, "copy_engine needs to know the size, and does not go with up_to");
    if (copy_engine && any) call_.refuse(prefix, "copy_engine needs to know the peer, and does not go with any source");
    const bool near = any || roster.is_near(posting.peer);
    if (up_to && !near)
      call_.refuse(prefix, "peer is on another machine, and NCCL cannot receive a size that it is not told");
    Checked word{};
    if (length != nullptr) {
      if (bytes_between(nullptr, length) % alignof(std::int64_t) != 0) call_.refuse(prefix, "length is not aligned");
      note(index, word = call_.check_array((prefix + "length").c_str(), {length, 1}), true);
    }

    const int peer = near && !any ? roster.seat_of(posting.peer) : posting.peer;
    const ElementType& element = element_types.at(posting.element);
    return {.data = data.data,
            .bytes = data.bytes,
            .slots = nullptr,
            .length = reinterpret_cast<std::int64_t*>(word.data),
            .tag = static_cast<std::uint32_t>(posting.tag),
            .layout = posting.layout,
            .peer = any ? p2p::any_peer : static_cast<std::uint8_t>(peer),
            .queue = 0,
            .element = posting.element,
            .element_bytes = element.bytes,
            .sends = posting.sends,
            .up_to = up_to,
            .floating = element.has_nan,
            .by_engine = copy_engine && near && data.bytes > eager_limit};
  }

  void check_together(const std::vector<Descriptor>& messages, std::size_t far) {
    if (far > protocol::leg_limit)
      call_.refuse("it has ", far, " messages for other machines, and may have ", protocol::leg_limit);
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

Posting::Posting(const Send& send)
    : data(send.data),
      peer(send.peer),
      tag(send.tag),
      sends(true),
      options{.copy_engine = send.options.copy_engine},
      element(element_of(data.type())) {}

Posting::Posting(const Recv& recv)
    : data(recv.data),
      peer(recv.peer),
      tag(recv.tag),
      sends(false),
      options(recv.options),
      element(element_of(data.type())) {}

Request post(const char* operation, Communicator& comm, std::span<const Posting> postings, StreamRef stream,
             Flow flow) {
  const ProfilerRange range(operation);
  const Invocation call(operation, comm, stream);
  if (postings.empty()) return {};
  detail::Context& context = call.context();
  Checks checks(call, std::string_view(operation) == "batch");
  std::vector<Descriptor> near;
  std::vector<Descriptor> far;
  const auto state = std::make_shared<detail::RequestState>(detail::RequestState{context.lifeline(), {}});
  const int self = context.roster().rank();
  for (const Posting& posting : postings) {
    const Descriptor message = checks.check(near.size() + far.size(), posting);
    if (flow == Flow::aside) {
      state->messages.push_back({message.bytes / message.element_bytes, message.sends ? self : posting.peer,
                                 message.element_bytes, near.size(), message.up_to});
    }
    (posting.peer == any_source || context.roster().is_near(posting.peer) ? near : far).push_back(message);
  }
  checks.check_together(near, far.size());

  // All that can be refused comes before the first launch.
  context.with_peers([&] { Messenger::of(context).prepare(near, flow, operation); });
  call.enter_in_journal(postings.front().peer);
  if (!far.empty()) state->end = post_far(call, far, flow);
  if (!near.empty()) {
    state->delivery = Messenger::of(context).post(operation, near, stream, flow);
    state->end = both(state->delivery, state->end);
  }
  if (flow == Flow::in_stream) call.check_if_complete();
  return detail::make_request(state);
}

}  // namespace ops

using ops::Flow;
using ops::Posting;

void connect(Communicator& comm, int peer) {
  const ops::ProfilerRange range("connect");
  const ops::Invocation call("connect", comm, {});
  detail::check_peer("connect", peer, comm.size());
  if (!call.context().roster().is_near(peer)) return;
  call.context().with_peers([&] {
    for (const bool sending : {true, false}) {
      for (std::uint8_t size = 0; size < ops::p2p::size_classes; ++size)
        ops::Messenger::of(call.context())
            .connections()
            .open(call.seat_of(peer), sending, static_cast<ops::p2p::SizeClass>(size));
    }
  });
}

void send(Communicator& comm, ConstArrayRef data, int peer, int tag, StreamRef stream, const SendOptions& options) {
  ops::post("send", comm, std::array{Posting(Send{data, peer, tag, options})}, stream, Flow::in_stream);
}

void recv(Communicator& comm, ArrayRef data, int peer, int tag, StreamRef stream, const RecvOptions& options) {
  ops::post("recv", comm, std::array{Posting(Recv{data, peer, tag, options})}, stream, Flow::in_stream);
}

Request isend(Communicator& comm, ConstArrayRef data, int peer, int tag, StreamRef stream, const SendOptions& options) {
  return ops::post("isend", comm, std::array{Posting(Send{data, peer, tag, options})}, stream, Flow::aside);
}

Request irecv(Communicator& comm, ArrayRef data, int peer, int tag, StreamRef stream, const RecvOptions& options) {
  return ops::post("irecv", comm, std::array{Posting(Recv{data, peer, tag, options})}, stream, Flow::aside);
}

Request batch(Communicator& comm, std::span<const Message> messages, StreamRef stream) {
  std::vector<Posting> postings;
  for (const Message& message : messages) std::visit([&](const auto& one) { postings.emplace_back(one); }, message);
  return ops::post("batch", comm, postings, stream, Flow::aside);
}

}  // namespace peerheap
