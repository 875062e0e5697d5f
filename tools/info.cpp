#include "info.hpp"

#include <iomanip>
#include <thread>

#include "bootstrap/job.hpp"
#include "exec/cuda/gpu.hpp"
#include "os/sizes.hpp"
#include "os/text.hpp"
#include "peerheap/peerheap.hpp"
#include "support/processor.hpp"

namespace peerheap::tool {
namespace {

const char* describe(exec::PeerAccess access) {
  if (access == exec::PeerAccess::atomics) return "peer access with atomics (costed as NVLink)";
  return access == exec::PeerAccess::plain ? "peer access (costed as PCIe)" : "no peer access (use pinned memory)";
}

void print_gpus(std::ostream& out) {
  const int count = exec::gpu_count();
  if (count == 0) out << "GPU       none: " << exec::why_no_gpu() << '\n';
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    const exec::Gpu gpu = exec::describe_gpu(ordinal);
    out << std::setw(10) << text("GPU ", ordinal) << gpu.name << ", sm_" << gpu.capability << ", "
        << gpu.multiprocessors << " SMs, " << gpu.bytes / mib << " MiB, " << gpu.uuid
        << (gpu.under_mps ? ", under MPS\n" : "\n");
    for (int other = 0; other < count; ++other) {
      if (other == ordinal) continue;
      out << "            to GPU " << other << ": "
          << describe(exec::peer_access(ordinal, exec::describe_gpu(other).uuid)) << '\n';
    }
  }
}

std::string try_memory(Memory memory) {
  if (memory != Memory::host && exec::gpu_count() == 0) return "not usable: " + exec::why_no_gpu();
  try {
    auto comm = Communicator::from_threads(ThreadRanks(1), 0, {.memory = memory});
    const auto buffer = comm.allocate<float>(1);
    all_reduce(comm, buffer, buffer);
    comm.synchronize();
    return "usable";
  } catch (const Error& error) {
    return text("not usable: ", error.what());
  }
}

std::string describe_job() {
  try {
    const bootstrap::Job job = bootstrap::job_from_environment();
    return job.launcher.empty() ? "none" : text(job.launcher, ", rank ", job.rank, " of ", job.size);
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace

void print_info(std::ostream& out) {
  out << std::left << "peerheap  " << version() << '\n';
  out << "CPU       " << support::make_cpu_processor()->name() << ", " << std::thread::hardware_concurrency()
      << " threads\n";
  print_gpus(out);
  for (const Memory memory : {Memory::cuda, Memory::pinned, Memory::host}) {
    out << (memory == Memory::cuda ? "memory    " : "          ") << std::setw(8) << to_string(memory)
        << try_memory(memory) << '\n';
  }
  out << "launcher  " << describe_job() << '\n';
  out << "limits    " << rank_limit << " ranks, " << channel_limit << " channels, " << (byte_limit >> 40)
      << " TiB an array\n";
}

}  // namespace peerheap::tool
