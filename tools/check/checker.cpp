#include "check/checker.hpp"

#include <iomanip>
#include <iostream>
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
Communicator join_hosts(const Join& join) {
  const bool on_one_machine =
      bootstrap::job_from_environment().layout == bootstrap::Layout::one_machine && !os::env("PEERHEAP_HOST_ID");
  return join(quiet_options(on_one_machine ? Memory::host : Memory::automatic, 120s));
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
      hosts_(join_hosts(join)),
      findings_{.hardware = cpu_->name(), .ranks = hosts_.size(), .machines = hosts_.machines()} {
  for (const std::string& theirs : gather_from_hosts(hosts_, PrivateNames::own())) names_.add(theirs);
}

Findings Checker::run() {
  try {
    for (const Memory memory : {Memory::cuda, Memory::pinned, Memory::nccl, Memory::host}) {
      if (options_.memory.value_or(memory) == memory) check_memory(memory);
    }
    if (!measured_ && findings_.failures() == 0)
      note({"memory", Outcome::failed, "no kind that was asked for is usable"});
    if (measured_ && reports()) note(lose_a_rank(*measured_ == Memory::nccl ? Memory::automatic : *measured_));
    support::meet(hosts_);
  } catch (const Error& error) {
    note({"the check's own ranks", Outcome::failed, error.what()});
  }
  findings_.nccl = names_.hidden(findings_.nccl);
  return findings_;
}

bool Checker::attempt(const std::string& check, const std::function<std::string()>& part) {
  std::string detail;
  std::string fault;
  try {
    detail = part();
  } catch (const std::exception& error) {
    fault = error.what();
  }
  const std::string faults = summary_of(gather_from_hosts(hosts_, fault));
  note({check, faults.empty() ? Outcome::passed : Outcome::failed, faults.empty() ? detail : faults});
  return faults.empty();
}

void Checker::note(Finding finding) {
  finding.detail = names_.hidden(finding.detail);
  if (reports())
    std::cerr << text(std::setiosflags(std::ios::left), std::setw(9), to_string(finding.outcome), finding.check, ": ",
                      finding.detail, '\n');
  findings_.checks.push_back(std::move(finding));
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
    if (options_.threads || findings_.shared_gpu) return "ranks share a GPU";
    try {
      (void)nccl::library();
    } catch (const Error& error) {
      return error.what();
    }
    const bool lacks_links = measured_ == Memory::pinned;
    return lacks_links ? "it needs peer access between all GPUs" : "";
  };
  return summary_of(gather_from_hosts(hosts_, own()));
}

void Checker::check_memory(Memory memory) {
  const auto named = [&](const char* check) { return text(to_string(memory), " memory, ", check); };
  if (const std::string why = obstacle_to(memory); !why.empty())
    return note({text(to_string(memory), " memory"), Outcome::skipped, why});

  const auto warnings = std::make_shared<Warnings>();
  CommunicatorOptions options = quiet_options(memory, 60s);
  options.on_warning = [warnings](const std::string& warning) { warnings->add(warning); };
  std::vector<Communicator> joined;
  const bool started = attempt(named("start-up"), [&] {
    const Communicator& comm = joined.emplace_back(join_(options));
    if (comm.gpu() && !gpu_) gpu_ = support::Processor::make(comm.gpu());
    return text("the slowest link is ", tuning::costs_of(detail::context_of(comm).topology().link).name);
  });
  if (!started) return;
  Communicator& comm = joined.front();
  support::Processor& processor = comm.gpu() ? *gpu_ : *cpu_;
  if (const std::string said = summary_of(gather_from_hosts(hosts_, warnings->all())); !said.empty())
    note({named("start-up"), Outcome::warning, said});
  const bool is_pinned_instead = support::most_of_hosts(hosts_, comm.memory() != memory ? 1 : 0) != 0;
  if (is_pinned_instead) return note({named("operations"), Outcome::skipped, "pinned memory takes its place"});
  comm.set_timeout(comm.gpu() ? 20s : 10s);  // a first matmul loads cuBLASLt
  const bool is_first = !measured_;
  if (is_first) {
    measured_ = memory;
    describe(comm, processor);
  }

  std::string failure;
  const auto next = [&](const char* check, const std::function<std::string()>& part) {
    if (!failure.empty()) return note({named(check), Outcome::skipped, "an earlier check has failed the communicator"});
    if (attempt(named(check), part)) return;
    try {
      comm.check();
    } catch (const Error& error) {
      failure = error.what();
    }
    failure = summary_of(gather_from_hosts(hosts_, failure));
  };
  const auto operations = [&](bool in_graphs) {
    return text(verify_operations(comm, hosts_, processor, in_graphs), " calls gave their references' results");
  };
  next("ordering", [&] { return test_ordering(comm); });
  next("operations", [&] { return operations(false); });
  if (comm.gpu()) next("operations in graphs", [&] { return operations(true); });
  if (is_first) next("links", [&] { return measure_links(comm); });
  if (is_first) next("race", [&] { return race(comm, processor); });
}

void Checker::describe(const Communicator& comm, const support::Processor& processor) {
  findings_.hardware = summary_of(gather_from_hosts(hosts_, processor.name()));
  findings_.on_gpu = comm.gpu().has_value();
  const int on_gpu = comm.gpu() ? detail::context_of(comm).topology().neighbours.on_gpu : 0;
  findings_.shared_gpu = support::most_of_hosts(hosts_, on_gpu) > 1;
}

std::string Checker::measure_links(Communicator& comm) {
  std::string mine;
  std::exception_ptr fault;
  try {
    for (const auto& [first, second, kind, latency, rate] : measure_pairs(comm))
      mine += bootstrap::pack(first, second, kind, latency, rate);
  } catch (const Error&) {
    fault = std::current_exception();  // it may have struck only one pair
  }
  for (const std::string& theirs : gather_from_hosts(hosts_, mine)) {
    for (bootstrap::Reader in(theirs); !in.at_end();)
      findings_.links.push_back(
          {in.get<int>(), in.get<int>(), in.get<std::string>(), in.get<double>(), in.get<double>()});
  }
  if (fault) std::rethrow_exception(fault);
  std::ranges::sort(findings_.links, {}, [](const LinkFigures& link) { return std::pair(link.first, link.second); });
  return text("measured ", findings_.links.size());
}

std::string Checker::race(Communicator& comm, support::Processor& processor) {
  BenchOptions bench;
  bench.operation = "all-reduce";
  bench.sizes = {kib, 16 * kib, 128 * kib, mib, (comm.gpu() ? 32 : 8) * mib};
  bench.buffers = {Buffers::ordinary};
  bench.threads = options_.threads;
  const Report report = measure(bench, comm, hosts_, processor);
  findings_.race = report.rows;
  findings_.nccl = report.nccl;
  findings_.race_setting = text(report.type, " on ordinary memory", report.in_graph ? ", in a CUDA graph" : "");
  return "every timed all-reduce was right" + (report.nccl.empty() ? "" : "; NCCL " + report.nccl);
}

}  // namespace peerheap::tool
