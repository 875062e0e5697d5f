#include "runtime/links/measure.hpp"

#include <algorithm>
#include <span>

#include "base/os/wait.hpp"
#include "bootstrap/bytes.hpp"
#include "kernel/rounds.hpp"
#include "runtime/call.hpp"
#include "runtime/links/kernels.hpp"

namespace peerheap::runtime {
namespace {

using kernel::LinkTimer;

class LinkMeter {
 public:
  LinkMeter(detail::Context& context, bootstrap::HostGroup& host_group, const char* operation)
      : context_(context), host_group_(host_group), operation_(operation) {
    host_group.together(
        operation, [&] { mailbox_ = context.executor().allocate_mailbox(kernel::block_limit * sizeof(kernel::Word)); });
  }

  /// Microseconds for a round. A short run warms up, and tells how many rounds fit the time. Then the better of two
  /// counts, since a host may hold up any one.
  double round_us(LinkTimer::Traffic traffic, std::size_t share, int blocks) {
    constexpr double run_us = 500;
    const auto time = [&](std::uint32_t rounds) {
      return run(traffic, {static_cast<std::uint32_t>(share), rounds}, blocks) / rounds;
    };
    const double rough = time(2);
    if (rough > run_us) return rough;
    const auto rounds = static_cast<std::uint32_t>(std::clamp(run_us / rough, 2.0, 64.0));
    const double first = time(rounds);
    return std::min(first, time(rounds));
  }

  /// Microseconds for each byte that a rank sends.
  double byte_us(LinkTimer::Traffic traffic, std::size_t peers) {
    const tuning::LinkCosts& costs = tuning::costs_of(context_.topology().link);
    const std::size_t room = context_.workspace().staging_slot / kernel::Pipeline::cells;
    const std::size_t blocks = std::min(static_cast<std::size_t>(context_.block_cap(0)), room / kernel::share_grain);
    const std::size_t share = round_down(std::min(room / blocks, costs.chunk / peers), kernel::share_grain);
    return round_us(traffic, share, static_cast<int>(blocks)) / static_cast<double>(share * blocks * peers);
  }

 private:
  double run(LinkTimer::Traffic traffic, kernel::Pipeline pipeline, int blocks) {
    kernel::Word longest = 1;
    for (const bootstrap::Part& part : host_group_.agree(
             operation_, [&] { return bootstrap::Part{bootstrap::pack(run_here(traffic, pipeline, blocks))}; }))
      longest = std::max(longest, bootstrap::Reader(part.bytes).get<kernel::Word>());
    return static_cast<double>(longest) / 1000;
  }

  /// It is the first of two pieces, so that it does not count among the user's collectives.
  kernel::Word run_here(LinkTimer::Traffic traffic, kernel::Pipeline pipeline, int blocks) {
    const std::span times(reinterpret_cast<kernel::Word*>(mailbox_.get()), static_cast<std::size_t>(blocks));
    const LinkTimer::Args args{{context_.workspace(), Call{.operation = Operation::barrier}.pack(), nullptr, 0},
                               traffic,
                               pipeline,
                               times.data()};
    exec::Executor& executor = context_.executor();
    executor.launch_in_background({kernel::LinkKernels::id<LinkTimer>(), &args, sizeof(args), exec::Ordering::stream,
                                   blocks, kernel::block_threads, 2, 0, 1},
                                  0, nullptr);
    os::poll_to_the_end([&] { return executor.background_idle(); });  // the kernel has the deadline
    context_.watchdog().conclude();
    context_.watchdog().check();
    return std::ranges::max(times);
  }

  detail::Context& context_;
  bootstrap::HostGroup& host_group_;
  const char* operation_;
  std::shared_ptr<std::byte> mailbox_;
};

}  // namespace

tuning::LinkSpeed measure_links(detail::Context& context, const char* operation) {
  return context.with_host_group([&](bootstrap::HostGroup& host_group) {
    using enum LinkTimer::Traffic;
    LinkMeter meter(context, host_group, operation);
    const double hop_us = meter.round_us(flags, 0, 1);
    const double released_us = meter.round_us(to_all, kernel::share_grain, 1);
    const double sent_us = meter.byte_us(to_all, static_cast<std::size_t>(context.size()) - 1);
    return tuning::LinkSpeed{hop_us, std::max(released_us - hop_us, 0.0), sent_us,
                             context.size() > 2 ? meter.byte_us(to_next, 1) : sent_us, /*measured=*/true};
  });
}

}  // namespace peerheap::runtime
