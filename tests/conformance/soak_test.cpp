// Long runs. They are short unless PEERHEAP_SOAK gives a number of operations.
#include <malloc.h>

#include <climits>
#include <deque>
#include <random>

#include "conformance/audit.hpp"
#include "conformance/harness.hpp"
#include "footprint.hpp"
#include "join_group.hpp"
#include "ops/halo/plan.hpp"

#if defined(PEERHEAP_HAS_CUDA)
#include "conformance/gpu_kernels.hpp"
#include "support/cuda_check.hpp"
#endif

namespace peerheap::test {
namespace {

std::optional<int> soak_length() { return os::env_integer("PEERHEAP_SOAK", 1, INT_MAX); }

/// Operations of all sorts and changing sizes, each followed by its audit.
class Chain {
 public:
  static constexpr int length = 100;

  explicit Chain(Rank& rank) : rank_(rank), symmetric_(rank.comm.allocate<int>(2 * room)) {
    rank.processor.write(tally_.data(), std::vector<Tally>(1));
    connect(rank.comm, rank.next);
    connect(rank.comm, rank.previous);
    const std::vector<Algorithm> algorithms = algorithms_of(Operation::all_reduce);
    std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed): all ranks draw the same
    for (int i = 0; i < length; ++i) {
      const auto count = static_cast<unsigned>(1 + (random() % (i % 25 == 0 ? most : 2U << (random() % 11))));
      Link& link = links_.emplace_back(Link{static_cast<Pattern>(i % static_cast<int>(Pattern::end)), count,
                                            algorithms.at(random() % algorithms.size()), random() % 2 == 0});
      if (link.pattern == Pattern::halo)
        link.halo =
            std::make_unique<Halo>(rank.comm, std::vector<FieldLayout>{{DataType::int32, {std::size_t{3} * count}}},
                                   std::vector<HaloAxis>{{rank.size, count, Boundary::periodic}});
    }
  }

  void enqueue() {
    Audit audit{rank_.me, rank_.size, tally_.data(), {}, 0, nullptr, nullptr, 0};
    for (Link& link : links_) {
      int* input = link.symmetric ? symmetric_.data() : ordinary_.data();
      audit.input = reinterpret_cast<unsigned*>(input);
      audit.input_count = 3 * link.count;
      run(audit);
      audit.output = reinterpret_cast<const unsigned*>(call(link, input, input + room));
      audit.pattern = link.pattern;
      audit.count = link.count;
    }
    audit.input_count = 0;
    run(audit);
  }

  /// Collective, like Rank::skip_to.
  void skip_to(std::uint64_t count) {
    rank_.skip_to(count);
    for (Link& link : links_) {
      if (link.halo) rank_.skip_to(count, *link.halo);
    }
    rank_.meet();
  }

  [[nodiscard]] Tally tally() const { return rank_.read(tally_).front(); }

 private:
  static constexpr unsigned most = 40'000;
  static constexpr std::size_t room = std::size_t{3} * most;

  struct Link {
    Pattern pattern;
    unsigned count;
    Algorithm algorithm;
    bool symmetric;
    std::unique_ptr<Halo> halo{};
  };

  /// Returns where the result lies.
  int* call(Link& link, int* input, int* output) {
    Communicator& comm = rank_.comm;
    const StreamRef stream = rank_.stream;
    const std::size_t count = link.count;
    switch (link.pattern) {
      case Pattern::sum:
        all_reduce(comm, {input, count}, {output, count}, stream, {.algorithm = link.algorithm});
        break;
      case Pattern::gather: all_gather(comm, {input, count}, {output, 3 * count}, stream); break;
      case Pattern::scatter: reduce_scatter(comm, {input, 3 * count}, {output, count}, stream); break;
      case Pattern::transpose: all_to_all(comm, {input, 3 * count}, {output, 3 * count}, stream); break;
      case Pattern::from_first: broadcast(comm, {input, count}, 0, stream, {.algorithm = link.algorithm}); return input;
      case Pattern::halo: link.halo->exchange({input, 3 * count}, stream); return input;
      default:
        if (link.symmetric) {
          barrier(comm, stream);
          put_signal(comm, {output, count}, {input, count}, rank_.next, 0, stream);
          wait_signal(comm, rank_.previous, 0, stream);
        } else {
          batch(comm, {Send{{input, count}, rank_.next}, Recv{{output, count}, rank_.previous}}, stream).wait(stream);
        }
    }
    return output;
  }

  void run(const Audit& audit) const {
#if defined(PEERHEAP_HAS_CUDA)
    if (rank_.comm.gpu()) return launch_audit(audit, rank_.stream);
#endif
    audit.run(device::Thread{});
  }

  Rank& rank_;
  Buffer<int> symmetric_;
  std::span<int> ordinary_ = rank_.ordinary<int>(2 * room);
  std::span<Tally> tally_ = rank_.ordinary<Tally>(1);
  std::deque<Link> links_;
};

/// Matmuls on a stream of their own.
class MatmulLoad {
 public:
  explicit MatmulLoad(Rank& rank)
      : alone_(join_group(rank.comm, rank.me)), stream_(rank.processor.new_stream()), side_(alone_.gpu() ? 4096 : 24) {
    const Bytes values = Sample::alone(DataType::bfloat16, side_ * side_, 1).input;
    for (ArrayRef& matrix : matrices_) {
      matrix = {rank.processor.allocate(values.size()), side_ * side_, DataType::bfloat16};
      rank.processor.write(matrix.data(), values);
    }
    enqueue();
    wait();
    rank.meet();  // the first matmul loads its kernel, which waits for those of all threads
  }

  void enqueue() {
    for (int i = 0; i < 3; ++i)
      all_gather_matmul(alone_, matrices_[0], matrices_[0], {{matrices_[1], matrices_[2], side_}}, {side_, side_},
                        stream_);
  }

  void wait() { alone_.synchronize(stream_); }

 private:
  Communicator alone_;
  StreamRef stream_;
  std::size_t side_;
  std::array<ArrayRef, 3> matrices_;
};

TEST_P(ThreeRanks, SoaksUnderMatmulsWhileCountersWrap) {
  on_ranks([](Rank& rank) {
    Chain chain(rank);
    MatmulLoad load(rank);
    const Work replay = rank.prepare([&] { chain.enqueue(); });
    // Never close to a whole lap of a halo's flags, which after a skip would make old packets look new.
    const auto replays =
        divide_up(static_cast<std::size_t>(soak_length().value_or(1)), std::size_t{4} * Chain::length) | 4;
    for (const std::uint64_t limit : {1ULL << 31, 1ULL << 32, 1ULL << 63, 0ULL}) {
      // A halo plan counts only one round in a replay.
      chain.skip_to(limit - (replays / 2) - 1);
      for (std::size_t done = 1; done <= replays; ++done) {
        load.enqueue();
        replay();
        if (done % 3 != 0 && done != replays) continue;
        rank.comm.synchronize(rank.stream);
        load.wait();
      }
      if (soak_length() && rank.me == 0)
        std::cout << chain.tally().operations << " operations checked, " << chain.tally().wrong << " wrong\n"
                  << std::flush;
    }
    const auto [operations, wrong] = chain.tally();
    EXPECT_EQ(std::pair(operations, wrong), std::pair(4 * replays * Chain::length, 0U));
  });
}

/// What the process has from malloc, and what all processes have of the GPU.
std::pair<std::size_t, std::size_t> bytes_in_use([[maybe_unused]] std::optional<int> gpu) {
  std::size_t free = 0;
  std::size_t total = 0;
#if defined(PEERHEAP_HAS_CUDA)
  if (gpu) support::check_cuda(cudaMemGetInfo(&free, &total));
#endif
  const struct mallinfo2 heap = ::mallinfo2();
  return {heap.uordblks + heap.hblkhd, total - free};
}

TEST_P(TwoRanks, StaysFlatOverManyLives) {
  if (GetParam().mode == Mode::graph) GTEST_SKIP() << "it captures nothing";
  options.workspace_bytes = mib;
  on_ranks([](Rank& rank) {
    const auto field = rank.ordinary<int>(30);
    const auto live = [&](int lives) {
      for (int life = 0; life < lives; ++life) {
        Communicator comm = join_group(rank.comm, 0);
        const auto buffer = comm.allocate<int>(field.size());
        Halo(comm, {{DataType::int32, {field.size()}}}, {{2, 1}}).exchange(field, rank.stream);
        all_reduce(comm, field, buffer, rank.stream, {.op = ReduceOp::max});
        batch(comm, {Send{buffer, rank.next}, Recv{field, rank.next}}, rank.stream).wait(rank.stream);
        comm.synchronize(rank.stream);
        comm.close();
      }
      rank.meet();
    };
    const int lives = rounds(GetParam().needs_nccl() ? 10 : 100, 1000);  // NCCL takes half a second to end
    live(5);
    std::optional<Footprint> before;
    if (rank.me == 0) before.emplace();
    const auto [heap_before, gpu_before] = bytes_in_use(rank.comm.gpu());
    rank.meet();
    live(lives);
    if (before) {
      EXPECT_EQ(before->growth(), "");
      const auto [heap, gpu] = bytes_in_use(rank.comm.gpu());
      EXPECT_LT(heap, heap_before + ((rank.comm.gpu() ? 1024 : 64) * kib));  // caches, of malloc and of the driver
      EXPECT_LE(gpu, gpu_before + (rank.comm.gpu() ? 128 * mib : 0));        // the last life's may be freed late
    }
    rank.meet();
  });
}

}  // namespace
}  // namespace peerheap::test
