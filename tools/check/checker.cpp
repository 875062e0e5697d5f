#include "check/checker.hpp"

#include <mutex>

#include "base/text.hpp"
#include "bench/measure.hpp"
#include "bootstrap/job.hpp"
#include "check/parts.hpp"
#include "exec/cuda/gpu.hpp"
#include "nccl/library.hpp"
#include "runtime/links/ordering.hpp"
#include "support/hosts.hpp"

namespace peerheap::tool {
namespace {

using namespace std::chrono_literals;
using support::gather_from_hosts;

/// What it would print, it throws as well.
CommunicatorOptions quiet_options(Memory memory, std::chrono::seconds timeout) {
  return {.timeout = timeout, .memory = memory, .on_error = [](const Error&) {}, .on_warning = [](const auto&) {}};
}

/// On the CPU where it can be, so that it outlives a fault of a GPU's. Between machines it needs NCCL, and so a GPU.
Communicator join_hosts(const Join& join, std::chrono::seconds deadline) {
  const bool on_one_machine =
      bootstrap::job_from_environment().layout == bootstrap::Layout::one_machine && !os::env("PEERHEAP_HOST_ID");
  return join(quiet_options(on_one_machine ? Memory::host : Memory::automatic, deadline + 120s));
}

PrivateNames names_of_all(Communicator& hosts) {
  PrivateNames names;
  for (const std::string& theirs : gather_from_hosts(hosts, PrivateNames::own())) names.add(theirs);
  return names;
}

/// A communicator may give one from any thread.
class Warnings {
 public:
  void add(const std::string& warning) {
    const std::scoped_lock lock(mutex_);
    all_ += (all_.empty() ? "" : "; ") + warning;
  }

  [[nodiscard]] std::string all() {
    const std::scoped_lock lock(mutex_);
    return all_;
  }

 private:
  std::mutex mutex_;
  std::string all_;
};

/// Up to three that differ, and how many more there are.
std::string summary_of(const std::vector<std::string>& messages) {
  constexpr std::size_t shown = 3;
  std::vector<std::string> distinct;
  for (const std::string& message : messages) {
    if (!message.empty() && std::ranges::count(distinct, message) == 0) distinct.push_back(message);
  }
  std::string summary;
  for (std::size_t index = 0; index < std::min(shown, distinct.size()); ++index)
    summary += (index == 0 ? "" : "; ") + distinct[index];
  return distinct.size() > shown ? text(summary, "; and ", distinct.size() - shown, " more") : summary;
}

std::string test_ordering(Communicator& comm) {
  detail::Context& context = detail::context_of(comm);
  if (context.size() == 1) return "this rank is alone on its machine";
  const auto [rounds, faults] = runtime::test_ordering(context, "the ordering test", comm.gpu() ? 3000ms : 500ms);
  if (!faults.empty()) throw Error(summary_of(faults));
  return text(rounds, " rounds of payloads and of packets between each pair");
}

}  // namespace

Checker::Checker(const CheckOptions& options, const Join& join)
    : options_(options),
      join_(join),
      hosts_(join_hosts(join, options.deadline)),
      journal_(options, {.hardware = cpu_->name(), .ranks = hosts_.size(), .machines = hosts_.machines()},
               names_of_all(hosts_), hosts_.rank() == 0) {}

int Checker::run() {
  try {
    for (const Memory memory : {Memory::cuda, Memory::pinned, Memory::nccl, Memory::host}) {
      if (options_.memory.value_or(memory) == memory) check_memory(memory);
    }
    if (const std::optional<Memory> memory = measured_) {
      check_loss(*memory);
      if (gpu_ && memory != Memory::host) race_nccl(*memory);
    } else if (journal_.failures() == 0) {
      journal_.note({"memory", Outcome::failed, "no kind that was asked for is usable"});
    }
  } catch (const Error& error) {
    journal_.note({"the check's own ranks", Outcome::failed, error.what()});
  }
  return journal_.report();
}

bool Checker::attempt(const std::string& check, const std::function<std::string()>& part, Outcome if_not) {
  journal_.begin(check, if_not);
  std::string detail;
  std::string fault;
  try {
    detail = part();
  } catch (const Mismatch& error) {
    if (error.operation() != support::meeting_of_hosts) fault = error.what();
  } catch (const std::exception& error) {
    fault = error.what();
  }
  const std::string faults = summary_of(gather_faults(fault));
  journal_.note({check, faults.empty() ? Outcome::passed : if_not, faults.empty() ? detail : faults});
  return faults.empty();
}

/// A rank that has thrown comes here while others may still meet inside the part. That is a Mismatch for them, which
/// brings them here too.
std::vector<std::string> Checker::gather_faults(const std::string& own) {
  for (;;) {
    try {
      return gather_from_hosts(hosts_, own, "the end of a check");
    } catch (const Mismatch&) {
      hosts_.check();
    }
  }
}

/// Why this kind cannot be used here through no fault of the library's; empty if it can.
std::string Checker::obstacle_to(Memory memory) {
  const auto own = [&]() -> std::string {
    if (memory == Memory::host) return hosts_.machines() > 1 && hosts_.gpu() ? "it serves only one machine" : "";
    try {
      if (exec::gpu_count() == 0) return exec::why_no_gpu();
    } catch (const Error&) {
      return "";  // a CUDA that is broken fails the start-up
    }
    if (memory != Memory::nccl) return "";
    if (options_.threads || shares_gpu_) return "ranks share a GPU";
    try {
      (void)nccl::library();
    } catch (const Error& error) {
      return error.what();
    }
    return lacks_links_ ? "it needs peer access between all GPUs" : "";
  };
  return summary_of(gather_from_hosts(hosts_, own()));
}

void Checker::check_memory(Memory memory) {
  const auto named = [&](const char* check) { return text(to_string(memory), " memory, ", check); };
  if (const std::string why = obstacle_to(memory); !why.empty())
    return journal_.note({text(to_string(memory), " memory"), Outcome::skipped, why});

  const auto warnings = std::make_shared<Warnings>();
  CommunicatorOptions options = quiet_options(memory, 60s);
  options.on_warning = [warnings](const std::string& warning) { warnings->add(warning); };
  std::vector<Communicator> joined;
  const auto start = [&] {
    const Communicator& comm = joined.emplace_back(join_(options));
    if (comm.gpu() && !gpu_) gpu_ = support::Processor::make(comm.gpu());
    return text("the slowest link is ", tuning::costs_of(detail::context_of(comm).topology().link).name);
  };
  // NCCL may decline windows, which only programs that ask for them need.
  const bool is_optional = memory == Memory::nccl && !options_.memory;
  if (!attempt(named("start-up"), start, is_optional ? Outcome::warning : Outcome::failed)) return;
  Communicator& comm = joined.front();
  support::Processor& processor = comm.gpu() ? *gpu_ : *cpu_;
  if (const std::string said = summary_of(gather_from_hosts(hosts_, warnings->all())); !said.empty())
    journal_.note({named("start-up"), Outcome::warning, said});
  if (support::most_of_hosts(hosts_, comm.memory() != memory ? 1 : 0) != 0) {
    lacks_links_ = true;
    return journal_.note({named("operations"), Outcome::skipped, "pinned memory takes its place"});
  }
  comm.set_timeout(comm.gpu() ? 20s : 10s);  // a first matmul loads cuBLASLt
  const bool is_first = !measured_;
  if (is_first) {
    measured_ = memory;
    describe(comm, processor);
  }

  std::string failure;
  const auto next = [&](const char* check, const std::function<std::string()>& part) {
    if (!failure.empty())
      return journal_.note({named(check), Outcome::skipped, "an earlier check has failed the communicator"});
    if (attempt(named(check), part)) return;
    try {
      comm.check();
    } catch (const Error& error) {
      failure = error.what();
    }
    failure = summary_of(gather_from_hosts(hosts_, failure));
  };
  const auto operations = [&](bool in_graphs) { return verify_operations(comm, hosts_, processor, in_graphs); };
  next("ordering", [&] { return test_ordering(comm); });
  next("operations", [&] { return operations(false); });
  if (comm.gpu()) next("operations in graphs", [&] { return operations(true); });
  if (is_first) next("links", [&] { return measure_links(comm); });
  if (is_first) next("race", [&] { return race(comm, processor, /*with_nccl=*/false); });
}

void Checker::describe(const Communicator& comm, const support::Processor& processor) {
  const std::string hardware = summary_of(gather_from_hosts(hosts_, processor.name()));
  const int on_gpu = comm.gpu() ? detail::context_of(comm).topology().neighbours.on_gpu : 0;
  shares_gpu_ = support::most_of_hosts(hosts_, on_gpu) > 1;
  journal_.update([&](Findings& findings) {
    findings.hardware = hardware;
    findings.on_gpu = comm.gpu().has_value();
    findings.shared_gpu = shares_gpu_;
  });
}

std::string Checker::measure_links(Communicator& comm) {
  std::string mine;
  for (const auto& [first, second, kind, latency, rate] : measure_pairs(comm, hosts_))
    mine += bootstrap::pack(first, second, kind, latency, rate);
  std::vector<LinkFigures> links;
  for (const std::string& theirs : gather_from_hosts(hosts_, mine)) {
    for (bootstrap::Reader in(theirs); !in.at_end();)
      links.push_back({in.get<int>(), in.get<int>(), in.get<std::string>(), in.get<double>(), in.get<double>()});
  }
  std::ranges::sort(links, {}, [](const LinkFigures& link) { return std::pair(link.first, link.second); });
  journal_.update([&](Findings& findings) { findings.links = links; });
  return text("measured ", links.size());
}

std::string Checker::race(Communicator& comm, support::Processor& processor, bool with_nccl) {
  BenchOptions bench;
  bench.operation = "all-reduce";
  bench.sizes = {kib, 16 * kib, 128 * kib, mib, (comm.gpu() ? 32 : 8) * mib};
  bench.buffers = {Buffers::ordinary};
  bench.threads = options_.threads;
  bench.no_nccl = !with_nccl;
  const Report report = measure(bench, comm, hosts_, processor);
  journal_.update([&](Findings& findings) {
    findings.race = report.rows;
    findings.nccl = report.nccl;
    findings.race_setting = text(report.type, " on ordinary memory", report.in_graph ? ", in a CUDA graph" : "");
  });
  return with_nccl ? report.nccl : "every timed all-reduce was right";
}

/// It comes last, and is never a failure, since NCCL's waits have no deadline and its faults are not peerheap's.
void Checker::race_nccl(Memory memory) {
  const std::string check = "the race with NCCL";
  const auto own_obstacle = [&]() -> std::string {
    if (lacks_links_) return "NCCL can hang on links that lose writes";
    if (journal_.failures() != 0) return "an earlier check has failed";
    if (options_.threads) return "ranks that share a GPU need MPS for it";
    try {
      const nccl::SharedObject library(nccl::SharedObject::default_file());
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  };
  if (const std::string why = summary_of(gather_from_hosts(hosts_, own_obstacle())); !why.empty())
    return journal_.note({check, Outcome::skipped, why});
  std::vector<Communicator> joined;
  const auto part = [&] {
    return race(joined.emplace_back(join_(quiet_options(memory, 60s))), *gpu_, /*with_nccl=*/true);
  };
  if (!attempt(check, part, Outcome::warning) && !joined.empty()) joined.front().abort();
}

void Checker::check_loss(Memory memory) {
  if (hosts_.rank() == 0) journal_.note(lose_a_rank(memory == Memory::nccl ? Memory::automatic : memory));
  support::meet(hosts_);
}

}  // namespace peerheap::tool
