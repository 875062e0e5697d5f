#pragma once

#include <span>

#include "base/os/wait.hpp"
#include "kernel/pipeline.hpp"
#include "kernel/rounds.hpp"
#include "runtime/call.hpp"
#include "runtime/context.hpp"

namespace peerheap::runtime {

/// Runs kernels that try the links, on no stream of the user's, and gives them some words to answer in.
class ProbeStep {
 public:
  static constexpr std::size_t answer_words = kernel::block_limit;

  /// Collective.
  ProbeStep(detail::Context& context, bootstrap::HostGroup& host_group, const char* operation) : context_(context) {
    host_group.together(operation,
                        [&] { mailbox_ = context.executor().allocate_mailbox(answer_words * sizeof(kernel::Word)); });
  }

  [[nodiscard]] std::span<kernel::Word> answers() const {
    return {reinterpret_cast<kernel::Word*>(mailbox_.get()), answer_words};
  }

  [[nodiscard]] kernel::Collective collective() const {
    return {context_.workspace(), Call{.operation = Operation::barrier}.pack(), nullptr, 0};
  }

  /// The most blocks that a pipeline has room for, up to `wanted`, or with 0 up to the communicator's cap.
  [[nodiscard]] int blocks(int wanted = 0) const {
    return std::min(context_.block_cap(wanted), static_cast<int>(room() / kernel::share_grain));
  }

  /// What a pipeline on so many blocks would send each of so many peers at a time.
  [[nodiscard]] std::uint32_t share(int blocks, std::size_t peers) const {
    const std::size_t chunk = tuning::chunk_of_a_block(context_.topology().link, static_cast<unsigned>(blocks));
    return static_cast<std::uint32_t>(
        round_down(std::min(room() / static_cast<unsigned>(blocks), chunk / peers), kernel::share_grain));
  }

  /// Waits for its end, and throws if it has failed the communicator. It is the first of two pieces, so that it does
  /// not count among the user's collectives.
  template <class Args>
  void run(kernel::KernelId kernel, const Args& args, int blocks) const {
    exec::Executor& executor = context_.executor();
    const exec::Launch launch{kernel, &args, sizeof(args), exec::Ordering::stream, blocks, kernel::block_threads, 2,
                              0,      1};
    // On the CPU, a thread that polled for another's end would take a core from the ranks.
    context_.topology().gpu ? executor.launch_in_background(launch, 0, nullptr)
                            : executor.launch("a probe", launch, {});
    os::poll_to_the_end([&] { return executor.background_idle(); });  // the kernel has the deadline
    context_.watchdog().conclude();
    context_.watchdog().check();
  }

 private:
  [[nodiscard]] std::size_t room() const { return context_.workspace().staging_slot / kernel::Pipeline::cells; }

  detail::Context& context_;
  std::shared_ptr<std::byte> mailbox_;
};

}  // namespace peerheap::runtime
