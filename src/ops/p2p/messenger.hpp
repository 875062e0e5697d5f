// Launches the kernels for a rank's messages within its machine, and follows those that are outstanding.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "ops/p2p/connections.hpp"
#include "ops/p2p/outstanding.hpp"
#include "ops/p2p/pollers.hpp"
#include "ops/p2p/posted_batch.hpp"
#include "runtime/context.hpp"

namespace peerheap::ops {

enum class Flow : std::uint8_t { in_stream, async };

/// For a request whose own launches wait for its peers.
exec::Placement async_placement_for(std::span<const p2p::Descriptor> messages);

/// Thread-safe.
class Messenger final : public runtime::MessageService {
 public:
  /// `control_blocks` is where those start in each rank's workspace.
  Messenger(bootstrap::HostGroup& host_group, const runtime::Topology& topology, memory::Backend& backend,
            exec::Executor& executor, const kernel::Handle& comm, std::uint32_t control_blocks);
  Messenger(const Messenger&) = delete;
  Messenger& operator=(const Messenger&) = delete;
  ~Messenger() override;

  static Messenger& of(const detail::Context& context) { return static_cast<Messenger&>(context.messages()); }

  [[nodiscard]] Connections& connections() { return connections_; }
  [[nodiscard]] const p2p::Endpoint& endpoint() const { return endpoint_; }

  /// Whether a message has a size to be buffered, in a request with so many bytes in all, or with 0 in a blocking call.
  [[nodiscard]] bool may_buffer(std::size_t bytes, std::size_t request_bytes) const;

  /// Connects to the messages' peers, and fills in their slots and queues. Throws InvalidArgument past `request_limit`.
  void prepare(std::span<p2p::Descriptor> messages, Flow flow, const char* operation);

  std::shared_ptr<PostedBatch> post(const char* operation, std::span<const p2p::Descriptor> messages, StreamRef stream,
                                    Flow flow);

  /// For PostedBatch. Without a stream, it holds none.
  void wait(const char* operation, PostedBatch& posted_batch, std::optional<StreamRef> stream);
  void nudge() { pollers_.nudge(); }

  [[nodiscard]] bool has_finished(runtime::Unmatched unmatched) override;
  [[nodiscard]] bool has_pending() const override;
  [[nodiscard]] bool has_request_on(std::span<const std::byte> memory) override {
    return outstanding_.overlaps(memory);
  }
  void stop() override { pollers_.stop(); }

 private:
  /// A post that is a branch of a graph.
  struct Branch {
    std::uint64_t capture;
    std::shared_ptr<exec::Completion> post;
  };

  /// For each message, if the call is to take the buffered kernel. It sets them up if need be.
  std::vector<std::byte*> buffers_for(std::span<const p2p::Descriptor> messages, Flow flow);
  void capture_request(const char* operation, PostedBatch& posted_batch, StreamRef stream, std::uint64_t capture);
  /// Returns whether the post itself will begin the wait.
  bool follow_post(const char* operation, PostedBatch& posted_batch, StreamRef stream);
  void join_branch(const char* operation, StreamRef stream, std::uint64_t capture);
  [[nodiscard]] p2p::Call call_for(const PostedBatch& posted_batch, p2p::Role role) const;
  void launch_finish(p2p::Role role);

  bootstrap::HostGroup& host_group_;
  const runtime::Topology& topology_;
  exec::Executor& executor_;
  bool has_few_work_queues_;
  std::shared_ptr<std::byte> state_;
  std::shared_ptr<std::byte> host_words_;
  p2p::HostWords& host_;
  Connections connections_;
  p2p::Endpoint endpoint_;
  RecordPool records_;
  Pollers pollers_;
  std::shared_ptr<MessengerLink> link_ = std::make_shared<MessengerLink>();

  Outstanding outstanding_;
  std::atomic<const PostedBatch*> latest_ = nullptr;  // only to compare with

  std::mutex branches_mutex_;
  std::map<CUstream_st*, Branch> branches_;  // the last of each stream, until it is joined

  std::mutex finish_mutex_;
  bool closed_ = false;
};

}  // namespace peerheap::ops
