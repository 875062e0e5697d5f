// The transfer that opens every collective between machines. Each rank swaps one message with each of its partners
// (RankMap::partners), whose size does not depend on the call. So the ranks can compare their calls before NCCL is
// given a size that a peer could disagree with.
//
// Where all machines have the same number of ranks, the message has room for a small payload behind its call header.
// Each rank then has one partner on each other machine, and so comes to hold the payloads of a whole rail.
#pragma once

#include "runtime/internode/net_channel.hpp"

namespace peerheap::runtime {

class RollCall {
 public:
  static constexpr std::size_t header_bytes = sizeof(kernel::CallHeader);

  RollCall(const bootstrap::RankMap& rank_map, exec::Executor& executor);

  /// The most bytes of payload, which may be none. The same on all ranks.
  [[nodiscard]] std::size_t room() const { return stride_ - header_bytes; }

  void add(const NetChannel& channel, exec::Schedule& schedule, const Call& call,
           std::span<const std::byte> payload) const;

  /// After one with a payload: the messages of all machines in order, this one's too, `stride` bytes apart.
  [[nodiscard]] std::byte* inbox() const { return memory_.get(); }
  [[nodiscard]] std::size_t stride() const { return stride_; }

 private:
  std::vector<int> partners_;
  int rank_;
  std::size_t own_slot_;
  std::size_t stride_;
  std::shared_ptr<std::byte> memory_;  // the inbox, and as many slots to send from
};

}  // namespace peerheap::runtime
