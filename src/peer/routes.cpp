#include "peer/routes.hpp"

#include <algorithm>
#include <tuple>

#include "peerheap/errors.hpp"

namespace peerheap::peer {

std::map<int, std::optional<int>> choose_carriers(Driver& driver, Access& access, const std::set<int>& sources,
                                                  int target) {
  const auto reach = [&](int gpu, int peer) { return gpu == peer ? Reach::atomics : driver.reach(gpu, peer); };
  std::map<int, std::optional<int>> carriers;
  std::map<int, int> relayed;
  for (const int source : sources) {
    std::optional<int>& carrier = carriers[source];
    if (reach(source, target) == Reach::atomics && access.link_works(source, target)) {
      carrier = source;
      continue;
    }
    std::vector<std::tuple<bool, bool, bool, int, int>> ranked;  // the least first
    for (int gpu = 0; gpu < access.gpu_count(); ++gpu) {
      const Reach worse = std::min(reach(gpu, source), reach(gpu, target));
      if (worse != Reach::none)
        ranked.emplace_back(worse != Reach::atomics, gpu != source, gpu != target, relayed[gpu], gpu);
    }
    std::ranges::sort(ranked);
    for (const auto& candidate : ranked) {
      const int gpu = std::get<4>(candidate);
      try {
        if (!access.link_works(gpu, target) || !access.link_works(gpu, source)) continue;
      } catch (const Error&) {
        if (gpu == source || gpu == target) throw;
        continue;  // a neighbour that is full, or is another program's alone
      }
      carrier = gpu;
      ++relayed[gpu];
      break;
    }
  }
  return carriers;
}

}  // namespace peerheap::peer
