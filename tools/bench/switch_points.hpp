// Turns a race of the algorithms into the ranges of a tuning file. Pure logic.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "base/sizes.hpp"
#include "tuning/tuning_file.hpp"

namespace peerheap::tool {

/// For each size, the time of each algorithm.
using Times = std::map<std::size_t, std::vector<double>>;

/// The choices with the least product of times. A switch counts as a tenth more, so that noise does not cause one.
inline std::vector<tuning::SizeRange> fastest_ranges(const std::vector<Algorithm>& algorithms, const Times& times) {
  constexpr double cost_of_a_switch = 0.1;
  struct Path {
    double cost;
    std::vector<tuning::SizeRange> ranges;
  };
  std::vector<Path> ending_in;
  ending_in.reserve(algorithms.size());
  for (const Algorithm algorithm : algorithms) ending_in.push_back({0, {{algorithm, byte_limit}}});
  for (std::size_t last = 0; const auto& [bytes, each] : times) {
    Path best = std::ranges::min(ending_in, {}, &Path::cost);
    best.cost += cost_of_a_switch;
    best.ranges.back().up_to = last + ((bytes - last) / 2);
    for (std::size_t index = 0; index < algorithms.size(); ++index) {
      Path& path = ending_in[index];
      if (best.cost < path.cost) {
        path = best;
        path.ranges.push_back({algorithms[index], byte_limit});
      }
      path.cost += std::log(each[index]);
    }
    last = bytes;
  }
  return std::ranges::min(ending_in, {}, &Path::cost).ranges;
}

}  // namespace peerheap::tool
