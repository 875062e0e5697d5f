// The program of docs/tutorials/2-mpi-solver.md. It solves -u'' = 2 on (0, 1) with u = 0 at both ends.
//
//   mpirun -n 4 build/bin/example-jacobi-mpi
#include <mpi.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <peerheap/peerheap.hpp>
#include <vector>

namespace {

constexpr std::size_t points = 23;

peerheap::Communicator join(MPI_Comm mpi) {
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(mpi, &rank);
  MPI_Comm_size(mpi, &size);
  const auto all_gather = [mpi](std::span<const std::byte> mine, std::span<std::byte> all) {
    const auto bytes = static_cast<int>(mine.size());
    MPI_Allgather(mine.data(), bytes, MPI_BYTE, all.data(), bytes, MPI_BYTE, mpi);
  };
  return peerheap::Communicator::from_all_gather(rank, size, all_gather, {.memory = peerheap::Memory::host});
}

void solve(peerheap::Communicator& comm) {
  const auto ranks = static_cast<std::size_t>(comm.size());
  const std::size_t mine = (points + static_cast<std::size_t>(comm.rank())) / ranks;
  std::vector<double> u(mine + 2);  // with a halo cell at each end
  std::vector<double> next = u;
  peerheap::Halo halo(comm, {{.type = peerheap::DataType::float64, .shape = {u.size()}}},
                      {{.ranks = comm.size(), .width = 1, .boundary = peerheap::Boundary::zero}});

  const double h = 1.0 / (points + 1);
  int sweeps = 0;
  for (double change = 1; change > 1e-7; ++sweeps) {
    halo.exchange(u);
    change = 0;
    for (std::size_t i = 1; i <= mine; ++i) {
      next[i] = ((u[i - 1] + u[i + 1]) / 2) + (h * h);
      change = std::max(change, std::abs(next[i] - u[i]));
    }
    u.swap(next);
    peerheap::all_reduce(comm, {&change, 1}, {&change, 1}, {}, {.op = peerheap::ReduceOp::max});
  }

  double peak = *std::ranges::max_element(u);
  peerheap::all_reduce(comm, {&peak, 1}, {&peak, 1}, {}, {.op = peerheap::ReduceOp::max});
  if (comm.rank() == 0) std::printf("u(0.5) = %.4f after %d sweeps\n", peak, sweeps);
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  try {
    peerheap::Communicator comm = join(MPI_COMM_WORLD);
    solve(comm);
    comm.close();
  } catch (const peerheap::Error& error) {
    (void)std::fprintf(stderr, "%s\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
}
