#include "check/parts.hpp"
#include "runtime/links/measure.hpp"

namespace peerheap::tool {

// In round k, the ranks whose numbers add up to k are a pair, so each pair meets once and most ranks are busy.
std::vector<LinkFigures> measure_pairs(Communicator& comm, Communicator& hosts) {
  std::vector<int> names;
  for (int rank = 0; rank < comm.size(); ++rank) {
    if (comm.machine_of(rank) == comm.machine_of(comm.rank())) names.push_back(rank);
  }
  std::optional<Communicator> machine = split_by_machine(comm);
  Communicator& local = machine ? *machine : comm;

  std::vector<LinkFigures> links;
  for (int round = 0; round < local.size(); ++round) {
    const int partner = (round + local.size() - local.rank()) % local.size();
    auto pair = local.split(partner == local.rank() ? std::nullopt : std::optional(std::min(partner, local.rank())));
    // Threads on one GPU take turns, since one pair's set-up could hold up another's kernels.
    const int turns = detail::context_of(hosts).topology().neighbours.in_process > 1 ? local.size() : 1;
    for (int turn = 0; turn < turns; ++turn) {
      meet_if_threads(hosts);
      if (!pair || std::min(partner, local.rank()) % turns != turn) continue;
      detail::Context& context = detail::context_of(*pair);
      const tuning::LinkSpeed speed = runtime::measure_links(context, "measuring a link");
      if (local.rank() > partner) continue;
      links.push_back({comm.rank(), names[static_cast<std::size_t>(partner)],
                       tuning::costs_of(context.topology().link).name, speed.hop_us, 1e-3 / speed.sent_us});
    }
    meet_if_threads(hosts);
    if (pair) pair->close();
  }
  return links;
}

}  // namespace peerheap::tool
