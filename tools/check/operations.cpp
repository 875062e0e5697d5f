#include "base/algorithms.hpp"
#include "base/text.hpp"
#include "check/parts.hpp"
#include "exec/cuda/gpu.hpp"
#include "support/hosts.hpp"
#include "support/random_op.hpp"

namespace peerheap::tool {
namespace {

using support::Fixture;
using support::Op;

/// Short and long, on both kinds of memory. The types, alignments and roots are drawn, the same on every run.
std::vector<Op> cases_of(const support::KindInfo& kind, int ranks) {
  support::Rng rng(static_cast<std::uint64_t>(kind.kind));
  std::vector<Algorithm> algorithms = algorithms_of(kind.algorithms_of, ReduceOrder::any);
  algorithms.push_back(Algorithm::automatic);
  const std::size_t most = (Fixture::array_limit / sizeof(double) / static_cast<unsigned>(std::max(ranks, 4))) - 1;
  std::vector<Op> cases;
  for (const Algorithm algorithm : algorithms) {
    for (const bool symmetric : {false, true}) {
      for (const std::size_t count : {1 + rng.below(std::min<std::size_t>(300, most)), most}) {
        Op& op = cases.emplace_back(Op::draw(rng, ranks));
        op.kind = kind.kind;
        op.algorithm = algorithm;
        op.symmetric = symmetric;
        op.count = count;
        if (order_of(algorithm) == ReduceOrder::any) op.type = DataType::int32;  // whose sums have one right answer
      }
    }
  }
  return cases;
}

/// Why the matmuls and the gather with progress cannot run here; empty if they can. Collective.
std::string obstacle_to_overlap(Communicator& comm, Communicator& hosts) {
  constexpr int most_threads_on_a_gpu = 6;
  std::string own;
  if (detail::context_of(comm).topology().neighbours.in_context > most_threads_on_a_gpu)
    own = "so many threads on one GPU lack work queues";
  if (comm.gpu() && !exec::has_blas()) own = "cuBLASLt is not on the library path";
  return std::ranges::max(support::gather_from_hosts(hosts, own));
}

bool overlaps(support::Kind kind) {
  using enum support::Kind;
  return kind == gather_with_progress || kind == gather_matmul || kind == matmul_scatter;
}

/// A wrong value is seen by one rank, which must keep in step with the others.
struct Verifier {
  Communicator& hosts;
  support::Processor& processor;
  bool in_graphs;
  std::size_t calls = 0;
  std::optional<std::string> first_wrong{};

  void run(Communicator& comm, Fixture& fixture, const Op& op) {
    const auto enqueue = op.prepare(comm, fixture, 0);
    support::Work call = [&] { enqueue(processor.stream()); };
    if (in_graphs) call = processor.capture(call);
    meet_if_threads(hosts);
    call();
    comm.synchronize(processor.stream());
    comm.synchronize();
    ++calls;
    try {
      fixture.check(/*failed=*/false);
    } catch (const support::Broken& broken) {
      if (!first_wrong) first_wrong = broken.what();
    }
  }
};

}  // namespace

std::string verify_operations(Communicator& comm, Communicator& hosts, support::Processor& processor, bool in_graphs) {
  std::byte* ordinary = processor.allocate(Fixture::room);
  const std::string obstacle = obstacle_to_overlap(comm, hosts);
  Verifier verifier{hosts, processor, in_graphs};
  const auto run_on = [&](Communicator& ranks) {
    Fixture fixture(ranks, processor, ordinary);
    for (const support::KindInfo& kind : support::kinds) {
      if ((ranks.machines() > 1 && !kind.spans_machines) || (!obstacle.empty() && overlaps(kind.kind))) continue;
      for (const Op& op : cases_of(kind, ranks.size())) {
        if (ranks.machines() == 1 || op.algorithm == Algorithm::automatic) verifier.run(ranks, fixture, op);
      }
    }
    meet_if_threads(hosts);
    processor.drop_graphs();
  };
  run_on(comm);
  if (auto machine = split_by_machine(comm); machine && machine->size() > 1) run_on(*machine);
  if (verifier.first_wrong) throw support::Broken(*verifier.first_wrong);
  return text(verifier.calls, " calls gave their references' results",
              obstacle.empty() ? "" : "; the overlapping operations were left out, since " + obstacle);
}

}  // namespace peerheap::tool
