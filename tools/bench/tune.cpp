#include "bench/tune.hpp"

#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "base/sizes.hpp"
#include "base/text.hpp"
#include "bench/switch_points.hpp"
#include "runtime/context.hpp"

namespace peerheap::tool {
namespace {

using tuning::Tuning;

[[noreturn]] void refuse_to_replace(const std::string& path, const std::string& why) {
  throw InvalidArgument(text("will not replace ", path, ": ", why, ". Remove it, or name another file with --output"));
}

/// A file of ours that cannot be read now may be a later release's, or have a user's edits.
Tuning existing(const std::string& path) {
  try {
    return tuning::read_tuning(path).value_or(Tuning{});
  } catch (const InvalidArgument& error) {
    refuse_to_replace(path, error.what());
  }
}

/// What the file holds, with the model that is being measured.
Tuning to_add_to(const std::string& path, const Tuning& measured) {
  Tuning tuning = existing(path);
  const std::string& model = measured.cpu.empty() ? measured.gpu : measured.cpu;
  const std::string before = std::exchange(measured.cpu.empty() ? tuning.gpu : tuning.cpu, model);
  if (!before.empty() && before != model)
    refuse_to_replace(path, text("it was measured on ", before, ", and this is ", model));
  return tuning;
}

}  // namespace

std::string prepare_to_tune(const std::optional<std::string>& chosen) {
  const std::optional<std::filesystem::path> path = chosen ? *chosen : tuning::tuning_path();
  if (!path || path->empty()) throw InvalidArgument("there is no tuning file to write; name one with --output");
  (void)existing(*path);
  setenv("PEERHEAP_TUNING", "none", 1);  // NOLINT(concurrency-mt-unsafe): there is one thread yet
  return *path;
}

void tune(const BenchOptions& options, Communicator& comm, Communicator& hosts, support::Processor& processor) {
  const runtime::Topology& topology = detail::context_of(comm).topology();
  Tuning measured;
  (topology.gpu ? measured.gpu : measured.cpu) = processor.name();
  measured = Tuning::parse(measured.format());  // the name as the file will have it
  const std::string path = options.tuning_file.value_or("");
  (void)to_add_to(path, measured);
  for (const Operation operation : tuning::tuned_operations) {
    BenchOptions race = options;
    race.operation = peerheap::to_string(operation);
    race.no_nccl = true;
    race.brief = true;
    race.buffers = {Buffers::ordinary};
    if (topology.link_fault.empty()) race.buffers.push_back(Buffers::symmetric);
    race.algorithms = algorithms_of(operation);
    std::ranges::sort(race.sizes);
    race.sizes.erase(std::ranges::unique(race.sizes).begin(), race.sizes.end());

    std::map<bool, Times> times;
    for (const Row& row : measure(race, comm, hosts, processor).rows)
      times[row.buffers == to_string(Buffers::symmetric)][row.bytes].push_back(row.microseconds);
    for (const auto& [symmetric, each] : times)
      measured.entries[{topology.link, comm.size(), operation, symmetric}] = fastest_ranges(race.algorithms, each);
  }
  if (comm.rank() != 0) return;
  Tuning whole = to_add_to(path, measured);
  for (const auto& [key, ranges] : measured.entries) whole.entries[key] = ranges;
  tuning::write_tuning(path, whole);
  std::cout << measured.format() << "\nSaved in " << path << '\n';
}

}  // namespace peerheap::tool
