// Memory that an outside allocator asks for, and the rendezvous that makes it symmetric.
#include "conformance/harness.hpp"
#include "memory/heap/external_allocations.hpp"
#include "ops/all_reduce/plan.hpp"
#include "runtime/context.hpp"

namespace peerheap::test {
namespace {

class Block {
 public:
  Block(Rank& rank, std::size_t bytes)
      : data_(heap::allocate_block(detail::context_of(rank.comm).topology().memory_kind(), bytes),
              &heap::release_block) {}

  [[nodiscard]] std::span<int> part(std::size_t offset, std::size_t count) const {
    return {reinterpret_cast<int*>(data_.get()) + offset, count};
  }

 private:
  std::unique_ptr<std::byte, void (*)(const void*)> data_;
};

void rendezvous(Communicator& comm, std::span<int> array) {
  detail::context_of(comm).rendezvous(array.data(), array.size_bytes());
}

TEST_P(Conformance, MakesAPoolsBlockSymmetricAtItsRendezvous) {
  on_ranks([](Rank& rank) {
    const Block block(rank, mib);
    const auto array = block.part(128, 100'000);
    const auto inbox = block.part(200'000, 10);
    const AllReduceOptions two_shot{.algorithm = Algorithm::two_shot};
    rank.fill(array, rank.me + 1);
    EXPECT_TRUE(plan_all_reduce(rank.comm, array, array, two_shot).staged || rank.size == 1);
    expect_error<InvalidArgument>([&] { put(rank.comm, inbox, array.first(10), rank.next, rank.stream); },
                                  {"dst must"});

    rendezvous(rank.comm, array);
    rendezvous(rank.comm, inbox);
    EXPECT_FALSE(plan_all_reduce(rank.comm, array, array, two_shot).staged);
    rank.run([&] {
      put_signal(rank.comm, inbox, array.first(10), rank.next, 0, rank.stream);
      wait_signal(rank.comm, rank.previous, 0, rank.stream);
      all_reduce(rank.comm, array, array, rank.stream, two_shot);
    });
    EXPECT_THAT(rank.read(inbox), testing::Each(rank.previous + 1));
    EXPECT_THAT(rank.read(array), testing::Each(rank.size * (rank.size + 1) / 2));
  });
}

TEST_P(ThreeRanks, RefusesARendezvousOnAllRanksOrNone) {
  on_ranks([](Rank& rank) {
    const bool odd = rank.me == 1;
    const Block first(rank, mib);
    const Block second(rank, mib);
    const Block uneven(rank, odd ? 8 * mib : mib);
    const auto ordinary = rank.ordinary<int>(10);
    const auto buffer = rank.comm.allocate<int>(10);
    const auto meet = [&](std::span<int> array) { return [&rank, array] { rendezvous(rank.comm, array); }; };

    expect_error<InvalidArgument>(meet(odd ? ordinary : first.part(0, 10)),
                                  {"failed on rank 1", "nor from a peerheap pool"});
    expect_error<InvalidArgument>(meet(first.part(0, odd ? 64 * mib : 10)), {"failed on rank 1", "past the end"});
    expect_error<InvalidArgument>(meet({buffer.peer(0), 10}), {"failed on rank 1", "a peer's copy"});
    expect_error<Mismatch>(meet(first.part(odd ? 4 : 0, 10)), {"from byte 16 of a new block", "from byte 0"});
    expect_error<Mismatch>(meet(odd ? buffer.slice(0, 10) : first.part(0, 10)), {"symmetric buffer 1", "a new block"});
    expect_error<Mismatch>(meet(uneven.part(0, 10)), {"8388608"});
    meet(buffer.slice(0, 10))();
    meet(first.part(0, 10))();
    expect_error<Mismatch>(meet((odd ? second : first).part(0, 10)), {"a new block", "symmetric buffer"});
    rank.run([&] { barrier(rank.comm, rank.stream); });
  });
}

TEST_P(ThreeRanks, SeesTheOverlapOfAGuestsTwoAddresses) {
  on_ranks([](Rank& rank) {
    const Block block(rank, mib);
    const auto array = block.part(0, 100);
    rendezvous(rank.comm, array);
    const auto place = detail::context_of(rank.comm).heap().find("test", "array", array.data(), array.size_bytes());
    ASSERT_TRUE(place);
    int* alias = reinterpret_cast<int*>(place->address);  // NOLINT(bugprone-unchecked-optional-access)
    EXPECT_NE(alias, array.data());
    expect_error<InvalidArgument>([&] { all_reduce(rank.comm, array, {alias + 1, 100}, rank.stream); }, {"overlap"});
  });
}

TEST_P(ThreeRanks, SharesABlockWithTwoCommunicatorsAndForgetsItWhenReleased) {
  on_ranks([](Rank& rank) {
    Communicator reversed = rank.comm.split(0, -rank.me).value();  // NOLINT(bugprone-unchecked-optional-access)
    const auto seen = rank.ordinary<int>(10);
    auto block = std::make_unique<Block>(rank, mib);
    const auto array = block->part(0, 10);
    rank.fill(array, rank.me);
    rendezvous(rank.comm, array);
    rendezvous(reversed, array);
    if (rank.me == 2) {
      block.reset();
      EXPECT_FALSE(detail::context_of(reversed).heap().find("test", "array", array.data(), 1));
    }
    rank.meet();
    if (block) {
      rank.run_alone([&] { get(rank.comm, seen.first(5), array.first(5), 1, rank.stream); });
      rank.run_alone([&] { get(reversed, seen.last(5), array.first(5), 0, rank.stream); });
      EXPECT_THAT(rank.read(seen), testing::ElementsAre(1, 1, 1, 1, 1, 2, 2, 2, 2, 2));
    }
    rank.meet();
  });
}

}  // namespace
}  // namespace peerheap::test
