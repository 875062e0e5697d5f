#include "runtime/links/measure.hpp"

#include <algorithm>

#include "bootstrap/bytes.hpp"
#include "runtime/links/kernels.hpp"
#include "runtime/links/probe_step.hpp"

namespace peerheap::runtime {
namespace {

using kernel::LinkTimer;

class LinkMeter {
 public:
  LinkMeter(detail::Context& context, bootstrap::HostGroup& host_group, const char* operation)
      : step_(context, host_group, operation), host_group_(host_group), operation_(operation) {}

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
    const int blocks = step_.blocks();
    const std::size_t share = step_.share(blocks, peers);
    return round_us(traffic, share, blocks) / static_cast<double>(share * peers) / blocks;
  }

 private:
  double run(LinkTimer::Traffic traffic, kernel::Pipeline pipeline, int blocks) {
    kernel::Word longest = 1;
    for (const bootstrap::Part& part : host_group_.agree(
             operation_, [&] { return bootstrap::Part{bootstrap::pack(run_here(traffic, pipeline, blocks))}; }))
      longest = std::max(longest, bootstrap::Reader(part.bytes).get<kernel::Word>());
    return static_cast<double>(longest) / 1000;
  }

  [[nodiscard]] kernel::Word run_here(LinkTimer::Traffic traffic, kernel::Pipeline pipeline, int blocks) const {
    const auto times = step_.answers().first(static_cast<std::size_t>(blocks));
    step_.run(kernel::LinkKernels::id<LinkTimer>(),
              LinkTimer::Args{step_.collective(), traffic, pipeline, times.data()}, blocks);
    return std::ranges::max(times);
  }

  ProbeStep step_;
  bootstrap::HostGroup& host_group_;
  const char* operation_;
};

}  // namespace

tuning::LinkSpeed measure_links(detail::Context& context, const char* operation) {
  return context.with_host_group([&](bootstrap::HostGroup& host_group) {
    using enum LinkTimer::Traffic;
    LinkMeter meter(context, host_group, operation);
    const double hop_us = meter.round_us(flags, 0, 1);
    const double released_us = meter.round_us(to_all, kernel::share_grain, 1);
    const double sent_us = meter.byte_us(to_all, static_cast<std::size_t>(context.size()) - 1);
    return tuning::LinkSpeed{hop_us,
                             std::max(released_us - hop_us, 0.0),
                             sent_us,
                             context.size() > 2 ? meter.byte_us(to_next, 1) : sent_us,
                             context.topology().speed.sharing,
                             /*measured=*/true};
  });
}

}  // namespace peerheap::runtime
