#include "info.hpp"

#include <iomanip>
#include <thread>

#include "base/sizes.hpp"
#include "base/text.hpp"
#include "bootstrap/job.hpp"
#include "exec/cuda/gpu.hpp"
#include "nccl/library.hpp"
#include "peerheap/peerheap.hpp"
#include "support/processor.hpp"
#include "tuning/tuning_file.hpp"

namespace peerheap::tool {
namespace {

const char* describe_link(peer::Machine& machine, int gpu, int other) {
  if (gpu == other) return "self";
  const peer::Reach reach = machine.driver.reach(gpu, other);
  if (reach == peer::Reach::none) return "none";
  try {
    if (!machine.access.link_works(gpu, other)) return "BROKEN";
  } catch (const Error&) {
    return "busy";  // one of the two is full, or is another program's alone
  }
  return reach == peer::Reach::atomics ? "NVLink" : "PCIe";
}

/// Why no GPU can be used, if none can. A failure of CUDA's is something to show here.
std::string lack_of_gpus() {
  try {
    return exec::gpu_count() == 0 ? exec::why_no_gpu() : "";
  } catch (const Error& error) {
    return error.what();
  }
}

void print_tuning(std::ostream& out) {
  const auto path = tuning::tuning_path();
  std::string warning;
  const auto gpu = lack_of_gpus().empty() ? std::optional(exec::describe_gpu(0).name) : std::nullopt;
  const std::size_t cases = tuning::load_tuning(gpu, warning).entries.size();
  if (warning.empty())
    warning =
        path && cases != 0 ? text(cases, " cases in ", path->string()) : "none; `peerheap tune` measures this machine";
  out << "tuning    " << warning << '\n';
}

void print_gpus(std::ostream& out) {
  if (const std::string why = lack_of_gpus(); !why.empty()) {
    out << "GPU       none: " << why << '\n';
    return;
  }
  for (int ordinal = 0; ordinal < exec::gpu_count(); ++ordinal) {
    const exec::Gpu gpu = exec::describe_gpu(ordinal);
    out << std::setw(10) << text("GPU ", ordinal) << gpu.name << ", sm_" << gpu.capability << ", "
        << gpu.multiprocessors << " SMs, " << gpu.bytes / mib << " MiB, " << gpu.uuid
        << (gpu.under_mps ? ", under MPS\n" : "\n");
  }
  print_links(out, peer::Machine::current());
}

std::string try_memory(Memory memory) {
  if (memory != Memory::host && !lack_of_gpus().empty()) return "not usable: " + lack_of_gpus();
  try {
    auto comm = Communicator::from_threads(ThreadRanks(1), 0, {.memory = memory});
    const auto buffer = comm.allocate<float>(1);
    all_reduce(comm, buffer, buffer);
    comm.synchronize();
    return memory == Memory::nccl ? "usable, with NCCL " + nccl::version_text(nccl::library().version) : "usable";
  } catch (const Error& error) {
    return text("not usable: ", error.what());
  }
}

std::string describe_job() {
  try {
    const bootstrap::Job job = bootstrap::job_from_environment();
    if (job.launcher.empty()) return "none";
    return text(job.launcher, ", rank ", job.rank, " of ", job.size,
                job.layout == bootstrap::Layout::several_machines ? ", on several machines" : "");
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace

void print_links(std::ostream& out, peer::Machine& machine) {
  const int count = machine.access.gpu_count();
  out << std::left << "links     from the row's GPU to the column's, each tried with a write\n" << std::setw(18) << "";
  for (int other = 0; other < count; ++other) out << std::setw(8) << text("GPU ", other);
  for (int gpu = 0; gpu < count; ++gpu) {
    out << "\n          " << std::setw(8) << text("GPU ", gpu);
    for (int other = 0; other < count; ++other) out << std::setw(8) << describe_link(machine, gpu, other);
  }
  out << '\n';
}

void print_info(std::ostream& out) {
  out << std::left << "peerheap  " << version() << '\n';
  out << "CPU       " << support::make_cpu_processor()->name() << ", " << std::thread::hardware_concurrency()
      << " threads\n";
  print_gpus(out);
  for (const Memory memory : {Memory::cuda, Memory::pinned, Memory::nccl, Memory::host}) {
    out << (memory == Memory::cuda ? "memory    " : "          ") << std::setw(8) << to_string(memory)
        << try_memory(memory) << '\n';
  }
  print_tuning(out);
  out << "launcher  " << describe_job() << '\n';
  out << "limits    " << rank_limit << " ranks on a machine, " << job_rank_limit << " in a job, " << channel_limit
      << " channels, " << (byte_limit >> 40) << " TiB an array\n";
}

}  // namespace peerheap::tool
