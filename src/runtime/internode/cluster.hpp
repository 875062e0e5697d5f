#pragma once

#include <map>
#include <mutex>

#include "runtime/internode/failure_notices.hpp"
#include "runtime/internode/net_channel.hpp"
#include "runtime/internode/roll_call.hpp"
#include "runtime/internode/survivor_ring.hpp"
#include "runtime/topology.hpp"

namespace peerheap::runtime {

/// Runs `step` on every rank of every machine, and gives each the bytes that all returned. Collective.
///
/// `step` may be a collective of the machine's host group. If one throws, or the ranks name different operations, all
/// throw and go on. If a rank is late or lost, the host group fails.
std::vector<bootstrap::Part> agree_across(nccl::Comm& hosts, bootstrap::HostGroup& host_group, const char* operation,
                                          const std::function<std::string()>& step);

/// What a communicator that spans machines has beyond its own machine's part. It takes four of NCCL's communicators,
/// since each runs one thing at a time: for the hosts, for collectives, for messages, and for notices of failures.
class Cluster {
 public:
  /// Collective.
  Cluster(std::shared_ptr<nccl::Comm> hosts, bootstrap::HostGroup& host_group, const char* operation,
          const Topology& topology, exec::Executor& executor, const kernel::Workspace& workspace);

  [[nodiscard]] const NetChannel& collectives() const { return *collectives_; }
  [[nodiscard]] const NetChannel& messages() const { return *messages_; }

  [[nodiscard]] FailureNotices& notices() const { return *notices_; }
  [[nodiscard]] SurvivorRing& survivor_ring() const { return *survivor_ring_; }

  /// These two are for one collective at a time.
  [[nodiscard]] const RollCall& roll_call() const { return *roll_call_; }
  [[nodiscard]] std::span<std::byte> scratch() const { return {scratch_.get(), scratch_bytes_}; }

  /// Calls `enqueue` with room for one call's messages, and keeps other threads out meanwhile. Each capture has its
  /// own, since a replay may run beside an eager call. Throws OutOfMemory.
  void with_message_room(std::size_t bytes, std::optional<std::uint64_t> capture,
                         const std::function<void(std::byte*)>& enqueue);

  /// As for a NetChannel.
  std::optional<bootstrap::Failure> look(int rank, os::Duration timeout);
  [[nodiscard]] std::optional<bootstrap::Failure> verdict(int rank, os::Duration timeout) const;
  [[nodiscard]] bool is_transferring() const { return collectives_->is_transferring() || messages_->is_transferring(); }
  void stop() const noexcept;
  [[nodiscard]] std::optional<std::string> error() const;

 private:
  struct Room {
    std::shared_ptr<std::byte> memory;
    std::size_t bytes;
  };

  exec::Executor& executor_;
  std::shared_ptr<nccl::Comm> hosts_;
  std::unique_ptr<NetChannel> collectives_;
  std::unique_ptr<NetChannel> messages_;
  std::unique_ptr<RollCall> roll_call_;
  std::unique_ptr<FailureNotices> notices_;
  std::unique_ptr<SurvivorRing> survivor_ring_;
  std::size_t scratch_bytes_;
  std::shared_ptr<std::byte> scratch_;

  std::mutex room_mutex_;
  Room room_;
  std::map<std::uint64_t, std::vector<Room>> rooms_of_graphs_;  // by capture
};

}  // namespace peerheap::runtime
