// Races the heat example's solver on peerheap against the same solver on NCCL, and checks that both give the same bits.
// Prints JSON.
//
//   peerheap launch -n 4 -- build/bin/bench-heat
//
// The plate is split by rows, so NCCL needs no packing. Ranks that share a GPU need MPS, and NCCL 2.30.
#include <algorithm>
#include <array>
#include <cstdio>

#include "heat/solver.hpp"
#include "report.hpp"
#include "runtime/context.hpp"
#include "support/nccl.hpp"

namespace {

using namespace peerheap;

constexpr std::size_t side = 1024;

heat::Network through(const support::Nccl& nccl, const heat::Block& block, int rank) {
  const auto exchange = [&nccl, block, rank](std::span<float> field, StreamRef stream) {
    const auto row = [&](std::size_t index) { return &field[(index * block.pitch()) + 1]; };
    const int below = rank + 1 < block.down ? rank + 1 : support::Nccl::nobody;
    nccl.exchange({{{rank - 1, row(1), row(0)}, {below, row(block.rows), row(block.rows + 1)}}},
                  block.columns * sizeof(float), stream);
  };
  return {exchange,
          [&nccl](const float* own, float* largest, StreamRef stream) { nccl.find_largest(own, largest, stream); }};
}

void run() {
  Communicator hosts = Communicator::from_env({.timeout = std::chrono::seconds(60), .memory = Memory::host});
  Communicator comm = Communicator::from_env({.timeout = std::chrono::seconds(10)});
  const runtime::Topology& topology = detail::context_of(comm).topology();
  const bool shared = topology.gpu && topology.neighbours.on_gpu > 1;
  const auto processor = support::Processor::make(comm.gpu());
  const auto clock = support::make_cpu_processor();
  std::string note = "not run: it needs GPUs, and MPS if ranks share one";
  std::unique_ptr<support::Nccl> nccl;
  if (topology.gpu && (!shared || topology.gpu->under_mps)) {
    nccl = support::Nccl::open(hosts, *processor, {topology.neighbours.on_gpu, shared ? topology.block_budget : 0, 0},
                               note);
  }

  const heat::Block block(side, comm.rank(), comm.size(), 1);
  std::vector<std::unique_ptr<heat::Solver>> solvers;
  solvers.push_back(heat::Solver::make(comm, block, heat::Network::of(comm, block)));
  if (nccl) solvers.push_back(heat::Solver::make(comm, block, through(*nccl, block, comm.rank())));

  // Taken in turns, so that both see the same state of the machine.
  std::array<std::array<double, 11>, 2> times{};
  for (std::size_t turn = 0; turn < times[0].size(); ++turn) {
    std::array<float, 2> residuals{};
    for (std::size_t which = 0; which < solvers.size(); ++which) {
      barrier(hosts);
      times.at(which).at(turn) = clock->time([&] { residuals.at(which) = solvers[which]->advance(); }) / heat::batch;
    }
    if (nccl && (residuals[0] != residuals[1] || solvers[0]->field() != solvers[1]->field()))
      throw Error("the two solvers differ");
  }
  for (auto& runs : times) {
    all_reduce(hosts, runs, runs, {}, {.op = ReduceOp::max});
    std::ranges::sort(runs);
  }
  if (comm.rank() != 0) return;
  print_report({processor->name(), comm.size(), shared},
               {Json::object({{"side", side},
                              {"microseconds", times[0][5]},
                              {"nccl", note},
                              {"nccl_microseconds", nccl ? Json(times[1][5]) : Json::null()}})});
}

}  // namespace

int main() try { run(); } catch (const std::exception& error) {
  (void)std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
