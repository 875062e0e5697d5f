#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "exec/executor.hpp"
#include "exec/host/sequences.hpp"
#include "exec/host/thread_pool.hpp"

namespace peerheap::exec {

/// Runs kernels on the CPU. A block is a thread, and the first is the caller's or the stream's.
class HostExecutor final : public Executor {
 public:
  /// The most blocks in a launch.
  static constexpr int max_blocks = 8;

  /// Gives each block several threads, as a GPU does. That is slower, and lets ThreadSanitizer see a block's races.
  void set_lanes(int lanes) { lanes_ = lanes; }

  void launch(const char* operation, const Launch& launch, StreamRef stream) override;
  std::shared_ptr<Completion> launch(const char* operation, const TaskSequence& sequence, StreamRef stream) override;
  std::shared_ptr<Completion> launch(const char* operation, Schedule schedule, StreamRef stream) override;
  void launch_in_background(const Launch& launch, std::size_t stream,
                            const std::shared_ptr<Completion>& after) override;
  [[nodiscard]] bool background_idle() noexcept override { return in_background_ == 0; }
  void keep_with_graph(std::shared_ptr<const void> /*object*/, StreamRef /*stream*/) override {}
  void check_reachable(const char* operation, const char* argument, const void* data, std::size_t bytes,
                       StreamRef stream) const override;
  [[nodiscard]] std::optional<std::uint64_t> capture_of(StreamRef /*stream*/) const override { return std::nullopt; }
  void synchronize(StreamRef stream) override;
  [[nodiscard]] bool idle() noexcept override { return issued_ == turn_ && pending_ == 0 && sequences_.idle(); }
  [[nodiscard]] bool has_graphs() const noexcept override { return false; }
  [[nodiscard]] std::shared_ptr<const Marker> mark_all_streams() override;
  [[nodiscard]] std::shared_ptr<std::byte> allocate_uninitialized(std::size_t bytes) override;
  [[nodiscard]] std::shared_ptr<std::byte> allocate_mailbox(std::size_t bytes) override;
  void write(void* destination, const void* source, std::size_t bytes) override;
  void clear(void* destination, std::size_t bytes) override;

 private:
  /// Runs `now` on the caller's thread if there is no stream, and else queues what `for_later` gives.
  template <class Now, class ForLater>
  void issue(const char* operation, Ordering ordering, StreamRef stream, const Now& now, const ForLater& for_later);
  template <class Work>
  void run_in_turn(Ordering ordering, std::uint64_t number, const Work& work) noexcept;
  std::shared_ptr<Completion> launch_async(const char* operation, const std::shared_ptr<const Schedule>& schedule,
                                           StreamRef stream);
  void run(const Task& task);
  void run(const Launch& launch);
  void run_on_pool(const Launch& launch);

  std::mutex issue_mutex_;
  std::atomic<std::uint64_t> issued_ = 0;  // collectives issued; it changes only under that lock
  std::atomic<std::uint64_t> turn_ = 0;    // collectives finished
  std::atomic<std::size_t> pending_ = 0;   // other launches that have not finished
  int lanes_ = 1;
  HostSequences sequences_;

  std::mutex background_mutex_;
  std::array<std::optional<CpuStream>, background_streams> background_;
  std::atomic<std::size_t> in_background_ = 0;

  std::mutex pools_mutex_;
  std::vector<std::unique_ptr<ThreadPool>> spare_pools_;
};

}  // namespace peerheap::exec
