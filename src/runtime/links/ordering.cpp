#include "runtime/links/ordering.hpp"

#include "base/text.hpp"
#include "runtime/links/kernels.hpp"
#include "runtime/links/probe_step.hpp"

namespace peerheap::runtime {
namespace {

using kernel::OrderingFault;

constexpr auto ordering_faults = std::to_array<Named<OrderingFault>>({
    {OrderingFault::flag_before_payload, "a flag arrived before the data that it announced"},
    {OrderingFault::slot_reused_early, "data was overwritten before it had been read"},
    {OrderingFault::torn_packet, "a packet arrived with its flag and the wrong data"},
});
static_assert(ordering_faults.size() * rank_limit <= ProbeStep::answer_words);

}  // namespace

OrderingResult test_ordering(detail::Context& context, const char* operation, os::Duration duration) {
  return context.with_host_group([&](bootstrap::HostGroup& host_group) {
    const ProbeStep step(context, host_group, operation);
    const int blocks = step.blocks(context.topology().gpu ? 0 : 2);
    const std::uint32_t share = step.share(blocks, static_cast<std::size_t>(context.size()) - 1);
    const auto end = os::Clock::now() + duration;
    const auto on_any_rank = [&](bool mine) {
      const auto parts = host_group.agree(operation, [&] { return bootstrap::Part{mine ? "yes" : ""}; });
      return std::ranges::count(parts, "yes", &bootstrap::Part::bytes) != 0;
    };
    // It stops at the first fault, since going on could end in a timeout that hides it.
    std::uint32_t tag = 1U << 20;
    const auto passes = [&](std::uint32_t rounds, bool in_packets) {
      const kernel::OrderingTest::Args args{step.collective(), {share, rounds}, tag, in_packets, step.answers().data()};
      host_group.together(operation, [&] { step.run(kernel::LinkKernels::id<kernel::OrderingTest>(), args, blocks); });
      tag += rounds;
      return !on_any_rank(std::ranges::max(step.answers()) != 0);
    };

    OrderingResult result{};
    // Short launches come first, since a round takes milliseconds where processes take turns on a GPU.
    for (std::uint32_t rounds = 16; passes(rounds, false) && passes(rounds, true);
         rounds = std::min(2 * rounds, 4096U)) {
      result.rounds += rounds;
      if (on_any_rank(os::Clock::now() > end)) break;
    }
    for (const auto& [fault, description] : ordering_faults) {
      for (int sender = 0; sender < context.size(); ++sender) {
        if (step.answers()[(static_cast<std::size_t>(fault) * rank_limit) + static_cast<unsigned>(sender)] == 0)
          continue;
        result.faults.push_back(
            text("from rank ", host_group.name(sender), " to rank ", host_group.name(), ", ", description));
      }
    }
    return result;
  });
}

}  // namespace peerheap::runtime
