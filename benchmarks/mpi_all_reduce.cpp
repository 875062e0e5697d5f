// Races MPI_Allreduce on the CPU, with both libraries on the same ordinary arrays of fp32. Prints JSON.
//
//   mpirun -n 2 build/bin/bench-mpi-all-reduce
#include <mpi.h>

#include <cstdio>

#include "base/sizes.hpp"
#include "peerheap/peerheap.hpp"
#include "report.hpp"
#include "support/stopwatch.hpp"

namespace {

using namespace peerheap;

void race() {
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  const auto all_gather = [](std::span<const std::byte> mine, std::span<std::byte> all) {
    const auto bytes = static_cast<int>(mine.size());
    MPI_Allgather(mine.data(), bytes, MPI_BYTE, all.data(), bytes, MPI_BYTE, MPI_COMM_WORLD);
  };
  auto comm = Communicator::from_all_gather(rank, size, all_gather,
                                            {.timeout = std::chrono::seconds(10), .memory = Memory::host});
  const auto processor = support::make_cpu_processor();
  support::Stopwatch stopwatch(comm, comm, *processor, false);
  std::byte* input = processor->allocate(16 * mib);
  std::byte* output = processor->allocate(16 * mib);

  std::vector<Json> results;
  for (std::size_t bytes = 8; bytes <= 16 * mib; bytes *= 2) {
    constexpr DataType type = DataType::float32;
    const std::size_t count = bytes / size_of(type);
    const auto sample = [&](std::uint64_t seed) {
      return support::Sample::make(type, ReduceOp::sum, count, comm, seed);
    };
    const auto our_call = [&] { all_reduce(comm, {input, count, type}, {output, count, type}); };
    const auto their_call = [&] {
      MPI_Allreduce(input, output, static_cast<int>(count), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    };
    const double ours = stopwatch.measure({type, input, output, sample, our_call});
    const double theirs = stopwatch.measure({type, input, output, sample, their_call, size * size * 0x1p-22});
    results.push_back(Json::object({{"bytes", bytes}, {"microseconds", ours}, {"mpi_microseconds", theirs}}));
  }
  if (rank == 0) print_report({processor->name(), size}, results);
}

}  // namespace

int main(int argc, char** argv) try {
  MPI_Init(&argc, &argv);
  race();
  MPI_Finalize();
} catch (const std::exception& error) {
  (void)std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
