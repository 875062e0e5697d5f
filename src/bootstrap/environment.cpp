// Works out the job from the launchers' variables.
//
// A process inherits those of every launcher above it: torchrun may run under srun, and mpirun in a container that sets
// WORLD_SIZE. The one that counts is the innermost, whose values the fewest of the process's ancestors have too.
#include <algorithm>
#include <climits>
#include <fstream>

#include "base/os/ancestry.hpp"
#include "base/os/process.hpp"
#include "base/text.hpp"
#include "bootstrap/job.hpp"
#include "bootstrap/launchers.hpp"

namespace peerheap::bootstrap {
namespace {

using Kind = Launcher::Kind;

constexpr const char* sallocs_step = "4294967290";
constexpr const char* by_hand = "To say it yourself, set PEERHEAP_RANK, PEERHEAP_SIZE and PEERHEAP_JOB on each rank";

bool is_set(const char* name) { return name != nullptr && os::env(name); }

/// Null if none is.
const char* first_set(const Variables& names) {
  const auto* found = std::ranges::find_if(names, is_set);
  return found != names.end() ? *found : nullptr;
}

std::optional<int> number_in(const Variables& names, int least, int most = INT_MAX) {
  return first_set(names) != nullptr ? os::env_integer(first_set(names), least, most) : std::nullopt;
}

std::string settings_of(const Variables& names) {
  std::string all;
  for (const char* name : names) {
    if (is_set(name)) all += text(all.empty() ? "" : " ", name, '=', os::env(name).value_or(""));
  }
  return all;
}

/// The start of the file in PALS_APINFO, which is the same in its versions 1 to 5.
struct PalsHeader {
  struct Table {
    std::size_t entry_bytes;
    std::size_t offset;
    int entries;
  };

  int version;
  std::size_t bytes;
  Table profiles, commands, ranks, machines;

  static std::optional<PalsHeader> read() {
    PalsHeader header{};
    std::ifstream file(os::env("PALS_APINFO").value_or(""), std::ios::binary);
    const bool whole = file.read(reinterpret_cast<char*>(&header), sizeof(header)).good();
    return whole && header.version >= 1 && header.version <= 5 ? std::optional(header) : std::nullopt;
  }
};

/// A launcher whose variables are set.
struct Candidate {
  const Launcher* launcher;
  std::size_t depth;  // how many processes, from this one upwards, started with the same values

  [[nodiscard]] std::optional<PalsHeader> pals() const {
    return launcher->kind == Kind::pals ? PalsHeader::read() : std::nullopt;
  }

  [[nodiscard]] std::optional<int> size() const {
    const auto header = pals();
    return header ? header->ranks.entries : number_in(launcher->size, 1);
  }

  [[nodiscard]] std::string describe() const {
    return settings_of({first_set(launcher->rank), first_set(launcher->size)}) + " (" + launcher->name + ')';
  }

  [[nodiscard]] Layout layout(int ranks) const {
    const auto header = pals();
    const auto machines = header ? header->machines.entries : number_in(launcher->machines, 1);
    const auto local_size = number_in(launcher->local_size, 1);
    if (!machines && !local_size) return Layout::unknown;
    const bool is_one = machines ? machines == 1 : local_size == ranks;
    return is_one ? Layout::one_machine : Layout::several_machines;
  }

  [[nodiscard]] bool contradicts(const Candidate& other) const {
    const auto differ = [](std::optional<int> a, std::optional<int> b) { return a && b && a != b; };
    return differ(size(), other.size()) || differ(number_in(launcher->rank, 0), number_in(other.launcher->rank, 0));
  }
};

std::size_t depth_of(const Launcher& launcher, const std::vector<os::Ancestor>& ancestors) {
  const Variables telling{first_set(launcher.signs), first_set(launcher.rank), first_set(launcher.size),
                          first_set(launcher.local_rank)};
  const auto differs = [&](const os::Ancestor& process) {
    return std::ranges::any_of(telling, [&](const char* name) {
      return name != nullptr && (!process.environment.contains(name) || process.environment.at(name) != os::env(name));
    });
  };
  return static_cast<std::size_t>(std::ranges::find_if(ancestors, differs) - ancestors.begin());
}

/// The innermost first.
std::vector<Candidate> find_candidates(const std::vector<os::Ancestor>& ancestors) {
  std::vector<Candidate> found;
  for (const Launcher& launcher : launchers) {
    if (first_set(launcher.signs) == nullptr) continue;
    const Candidate candidate{&launcher, depth_of(launcher, ancestors)};
    if (launcher.kind == Kind::pmix && (!found.empty() || candidate.depth == 0)) continue;
    if (launcher.kind == Kind::srun && os::env("SLURM_STEP_ID") == sallocs_step) continue;
    if (launcher.kind == Kind::torchrun && !candidate.size()) continue;  // as in a child that is to run alone
    found.push_back(candidate);
  }
  std::ranges::stable_sort(found, {}, &Candidate::depth);
  return found;
}

void refuse_ambiguity(const Candidate& inner, std::span<const Candidate> others) {
  const bool meant = inner.launcher->kind == Kind::ours || inner.launcher->kind == Kind::torchrun;
  for (const Candidate& other : others) {
    const bool unordered = !meant && other.depth == inner.depth && other.launcher->kind == Kind::generic;
    // A script's default of one rank would make a job of each.
    const bool alone = inner.launcher->kind == Kind::generic && inner.size() == 1;
    if ((unordered || alone) && inner.contradicts(other)) {
      throw InvalidArgument(text("the environment describes two jobs: ", inner.describe(), " and ", other.describe(),
                                 ". Unset the variables that are left over. ", by_hand));
    }
  }
}

Job rank_and_size_of(const Candidate& inner) {
  const Launcher& launcher = *inner.launcher;
  const auto incomplete = [&](const char* missing) {
    return InvalidArgument(text(first_set(launcher.signs), " is set, but ", missing, ". ", by_hand));
  };
  const auto size = inner.size();
  if (!size) {
    throw incomplete(launcher.size[0] != nullptr ? text(launcher.size[0], " is not").c_str()
                                                 : "nothing says how many ranks there are");
  }
  const auto rank = number_in(launcher.rank, 0, std::max(*size, 1) - 1);
  if (!rank) throw incomplete(text(launcher.rank[0], " is not").c_str());
  check_rank_and_size(launcher.name, *rank, *size);
  return {.id = "", .rank = *rank, .size = *size, .launcher = launcher.name, .layout = inner.layout(*size)};
}

}  // namespace

Job job_from_environment() {
  const std::vector<os::Ancestor> ancestors = os::ancestry();
  const std::vector<Candidate> candidates = find_candidates(ancestors);
  if (candidates.empty()) return {os::process_token()};
  const Candidate& inner = candidates.front();
  const auto others = std::span(candidates).subspan(1);
  refuse_ambiguity(inner, others);

  Job job = rank_and_size_of(inner);
  auto local_rank = number_in(inner.launcher->local_rank, -1);  // scripts write -1 for none
  job.global_id = settings_of(inner.launcher->ids);
  job.id = settings_of(inner.launcher->local_ids);
  // An outer `peerheap launch` may have started several jobs under its one name.
  const auto is_ours = [](const Candidate& it) { return it.launcher->kind == Kind::ours; };
  if (std::ranges::none_of(others, is_ours)) job.global_id += settings_of({"PEERHEAP_JOB"});
  if (job.global_id.empty() && job.id.empty()) {
    const std::size_t starter = std::max<std::size_t>(inner.depth, 1);
    if (starter >= ancestors.size() && job.size > 1) {
      throw InvalidArgument(text(inner.describe(), " do not tell this job from another, and its launcher is outside ",
                                 "this container; give all its ranks a name of their own in PEERHEAP_JOB"));
    }
    job.id =
        text("started by ", starter < ancestors.size() ? ancestors[starter].pid : 0, " in ", os::namespace_id("pid"));
  }

  // Generic variables are often copied from those of a launcher that knows more.
  for (const Candidate& outer : others) {
    if (inner.launcher->kind != Kind::generic || outer.size() != job.size) continue;
    job.global_id += ' ' + settings_of(outer.launcher->ids);
    if (job.layout == Layout::unknown) job.layout = outer.layout(job.size);
    if (!local_rank && !inner.contradicts(outer)) local_rank = number_in(outer.launcher->local_rank, -1);
  }
  if (job.layout == Layout::unknown && (job.size == 1 || is_loopback(os::env("MASTER_ADDR").value_or(""))))
    job.layout = Layout::one_machine;
  job.local_rank = local_rank >= 0 ? local_rank.value_or(0) : job.rank;
  job.id += ' ' + job.global_id;
  return job;
}

}  // namespace peerheap::bootstrap
