#include "bench/bench.hpp"

#include <malloc.h>

#include <iostream>

#include "base/os/process.hpp"
#include "base/text.hpp"
#include "bench/measure.hpp"
#include "bench/tune.hpp"
#include "bootstrap/job.hpp"
#include "exec/cuda/gpu.hpp"
#include "launch.hpp"
#include "ranks.hpp"
#include "support/nccl.hpp"

namespace peerheap::tool {
namespace {

bool has_no_choices(const BenchOptions& options) {
  return options.operation == "put" || options.operation == "send-recv";
}

bool needs_nccl(const BenchOptions& options) { return options.memory == Memory::nccl || options.machines.size() > 1; }

std::unique_ptr<support::Processor> run_rank(const BenchOptions& options, const Join& join) {
  CommunicatorOptions settings{
      .memory = Memory::host, .host_id = "", .on_error = [](const Error&) {}};    // main prints what is thrown
  if (!os::env("PEERHEAP_TIMEOUT")) settings.timeout = std::chrono::seconds(60);  // others may be loading NCCL
  Communicator hosts = join(settings);
  if (settings.timeout && !needs_nccl(options)) settings.timeout = std::chrono::seconds(10);
  settings.memory = options.memory;
  settings.host_id.reset();
  settings.dependent_launch = !options.no_dependent_launch;
  if (has_no_choices(options)) settings.max_blocks = options.max_blocks.front();
  Communicator comm = join(settings);

  auto processor = support::Processor::make(comm.gpu());
  if (options.tuning_file) {
    tune(options, comm, hosts, *processor);
  } else if (const Report report = measure(options, comm, hosts, *processor); comm.rank() == 0) {
    (options.json ? print_json : print_table)(std::cout, report);
  }
  return processor;
}

/// Each run makes large arrays on the host. Mapping them anew would take several times as long as all the rest.
void keep_freed_memory() {
  // NOLINTBEGIN(concurrency-mt-unsafe): there is one thread yet
  ::mallopt(M_MMAP_MAX, 0);
  ::mallopt(M_TRIM_THRESHOLD, -1);
  // NOLINTEND(concurrency-mt-unsafe)
}

}  // namespace

int bench(const BenchOptions& options, const std::vector<std::string>& own_command) {
  if (has_no_choices(options) &&
      (options.max_blocks.size() > 1 || options.algorithms != std::vector{Algorithm::automatic})) {
    throw InvalidArgument(options.operation + " has no choice of --algorithm, and takes one value of --max-blocks");
  }
  if (options.operation == "experts" && options.algorithms != std::vector{Algorithm::automatic})
    throw InvalidArgument("experts has no choice of --algorithm");
  if (const bootstrap::Job job = bootstrap::job_from_environment(); !job.launcher.empty()) {
    if (job.layout == bootstrap::Layout::several_machines)
      throw InvalidArgument("bench runs on one machine; --machines makes that look like several");
    if (options.threads || options.ranks.value_or(job.size) != job.size) {
      throw InvalidArgument(
          text(job.launcher, " has started ", job.size, " ranks already; leave out --ranks and --threads"));
    }
    keep_freed_memory();
    run_rank(options, Communicator::from_env);
    return 0;
  }

  const int ranks = options.ranks.value_or(2);
  if (needs_nccl(options)) {
    if (options.threads) throw InvalidArgument("nccl memory and --machines need ranks that are processes");
    if (ranks > exec::gpu_count()) {
      support::Nccl::prepare_to_share_gpus(options.nccl_blocks != 0 ? options.nccl_blocks : 128 / ranks);
      support::Nccl::keep_to_loopback();
    }
    return launch({.ranks = ranks, .machines = options.machines, .command = own_command});
  }
  const ThreadSettings settings;
  if (options.threads || processes_would_take_turns(options.memory, ranks)) {
    BenchOptions in_threads = options;
    in_threads.threads = true;
    run_threads(ranks, [&](const Join& join) { return run_rank(in_threads, join); });
    return 0;
  }
  settings.withdraw();
  return launch({.ranks = ranks, .command = own_command});
}

}  // namespace peerheap::tool
