// How the reason for a failure gets to other machines, where NCCL can only say that a connection has ended.
//
// A rank that fails sends its Failure to its partners (RankMap::partners), on a NCCL communicator that nothing else
// uses and that so outlives those that the failure stops. Nobody listens until they have lost a machine themselves,
// since a receive holds a kernel on the GPU. A rank that has heard the reason passes it on in its own notice.
#pragma once

#include "nccl/comm.hpp"

namespace peerheap::runtime {

class FailureNotices {
 public:
  /// The longest wait for a notice, and for its receiver.
  static constexpr os::Duration time_limit{1500};

  /// Collective.
  FailureNotices(std::shared_ptr<nccl::Comm> comm, bootstrap::HostGroup& host_group, const char* operation);

  /// Starts to listen to the partners on the machine of `lost`, or to all if that is -1. Only the first call counts.
  void listen(int lost);

  [[nodiscard]] std::optional<bootstrap::Failure> heard() const;

  /// Tells the partners in the background, and then closes. Only the first call counts.
  void announce(const bootstrap::Failure& failure, bool is_death_here);

 private:
  struct State {
    std::shared_ptr<nccl::Comm> comm;
    bootstrap::RankMap rank_map;
    std::shared_ptr<std::byte> slots;  // one to send from, and one for each partner
    std::atomic<bool> listening = false;
    std::optional<bootstrap::Failure> heard{};

    [[nodiscard]] std::byte* slot(std::size_t index) const;
    void receive(const std::vector<int>& senders);
    void send(const bootstrap::Failure& failure) const;
    void transfer(const std::vector<nccl::Transfer>& transfers) const;
  };

  std::shared_ptr<State> state_;
  std::once_flag listened_;
  std::once_flag announced_;
};

}  // namespace peerheap::runtime
