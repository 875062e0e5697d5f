// Jobs with more ranks than one machine may have, as threads over thread_nccl.cpp.
#include <malloc.h>
#include <sys/resource.h>

#include <barrier>
#include <future>
#include <numeric>

#include "base/sizes.hpp"
#include "base/text.hpp"
#include "conformance/find_in_nccl.hpp"
#include "expect.hpp"
#include "nccl/thread_nccl.hpp"
#include "peerheap/peerheap.hpp"

namespace peerheap::test {
namespace {

/// `machine_of` places each rank.
void on_ranks(int size, const std::function<int(int)>& machine_of,
              const std::function<void(Communicator&, std::barrier<>&)>& test) {
  std::barrier<> meeting(size);
  std::vector<std::span<const std::byte>> parts(static_cast<std::size_t>(size));
  const auto run = [&](int rank) {
    const auto all_gather = [&](std::span<const std::byte> mine, std::span<std::byte> all) {
      parts[static_cast<std::size_t>(rank)] = mine;
      meeting.arrive_and_wait();
      for (std::byte* next = all.data(); const auto part : parts) next = std::ranges::copy(part, next).out;
      meeting.arrive_and_wait();
    };
    auto comm = Communicator::from_all_gather(
        rank, size, all_gather,
        {.memory = Memory::host, .workspace_bytes = 2 * mib, .host_id = text(machine_of(rank))});
    test(comm, meeting);
    meeting.arrive_and_wait();
    comm.close();
  };
  std::vector<std::future<void>> threads(parts.size());
  for (int rank = 0; auto& thread : threads) thread = std::async(std::launch::async, run, rank++);
  for (auto& thread : threads) thread.wait();
  for (auto& thread : threads) thread.get();
}

NcclUse use_of(int rank) {
  NcclUse use;
  find_in_nccl<void(int, NcclUse*)>("threadNcclUse")(rank, &use);
  return use;
}

void check_all_reduce(Communicator& comm, std::size_t count) {
  std::vector<int> x(count);
  std::iota(x.begin(), x.end(), comm.rank());
  all_reduce(comm, x, x);
  std::vector<int> expected(count);
  for (int i = 0; int& value : expected) value = (comm.size() * i++) + (comm.size() * (comm.size() - 1) / 2);
  EXPECT_TRUE(x == expected) << count;
}

void check_shards_and_roots(Communicator& comm) {
  const auto ranks = static_cast<std::size_t>(comm.size());
  const int last = comm.size() - 1;
  std::vector<int> numbers(ranks);
  std::iota(numbers.begin(), numbers.end(), 0);
  std::vector<int> own{comm.rank()};
  std::vector<int> all(ranks);
  all_gather(comm, own, all);
  EXPECT_TRUE(all == numbers);
  reduce_scatter(comm, numbers, own);
  EXPECT_EQ(own[0], comm.rank() * comm.size());
  broadcast(comm, own, last);
  EXPECT_EQ(own[0], last * comm.size());
  own[0] = 1;
  reduce(comm, own, own, last);
  EXPECT_EQ(own[0], comm.rank() == last ? comm.size() : 1);
}

void check_neighbours(Communicator& comm, std::barrier<>& meeting) {
  const int next = (comm.rank() + 1) % comm.size();
  const int previous = (comm.rank() + comm.size() - 1) % comm.size();
  std::vector<int> row{-1, comm.rank(), -1};
  Halo halo(comm, {{DataType::int32, {3}}}, {{comm.size(), 1, Boundary::periodic}});
  halo.exchange(row);
  EXPECT_THAT(row, testing::ElementsAre(previous, comm.rank(), next));
  const int opposite = (comm.rank() + (comm.size() / 2)) % comm.size();
  batch(comm, {Send{std::span(row).subspan(1, 1), opposite, 7}, Recv{std::span(row).first(1), opposite, 7}}).wait();
  EXPECT_EQ(row[0], opposite);
  meeting.arrive_and_wait();  // or freeing the halo would poll for all the process's requests
}

struct Costs {
  std::size_t heap_bytes;  // for each rank
  NcclUse start;
  NcclUse small_sum;
  NcclUse large_sum;
};

Costs costs_on(int machines) {
  constexpr int each = 8;
  const auto in_use = [] { return mallinfo2().uordblks + mallinfo2().hblkhd; };
  const std::size_t before = in_use();
  const int watched = (machines * each) - 1;
  NcclUse last = use_of(watched);
  Costs costs{};
  on_ranks(
      machines * each, [](int rank) { return rank / each; },
      [&](Communicator& comm, std::barrier<>& meeting) {
        const auto note = [&](NcclUse& cost) {
          if (comm.rank() != watched) return;
          const NcclUse now = use_of(watched);
          cost = now - std::exchange(last, now);
        };
        meeting.arrive_and_wait();
        if (comm.rank() == 0) costs.heap_bytes = (in_use() - before) / static_cast<unsigned>(comm.size());
        meeting.arrive_and_wait();
        EXPECT_EQ(std::pair(comm.machines(), comm.machine_of(watched)), std::pair(machines, machines - 1));
        note(costs.start);
        check_all_reduce(comm, 64);
        note(costs.small_sum);
        check_all_reduce(comm, 64 * kib);  // one piece, of which every rank owns a part
        note(costs.large_sum);
        check_all_reduce(comm, 2001);  // which goes by rails
        check_shards_and_roots(comm);
        check_neighbours(comm, meeting);
      });
  std::cout << text(machines, " machines: ", costs.heap_bytes / kib, " KiB of heap and ", costs.start.connections,
                    " connections a rank\n");
  return costs;
}

TEST(ManyRanks, CostARankNoMoreThanInProportionToTheMachines) {
  rlimit descriptors{};
  getrlimit(RLIMIT_NOFILE, &descriptors);
  descriptors.rlim_cur = descriptors.rlim_max;
  setrlimit(RLIMIT_NOFILE, &descriptors);
  if (descriptors.rlim_max < 16'384) GTEST_SKIP() << "1024 ranks in one process need 16,384 descriptors";

  std::vector<std::size_t> heaps;
  for (const std::size_t machines : {16U, 128U}) {
    const Costs costs = costs_on(static_cast<int>(machines));
    const std::size_t others = machines - 1;
    EXPECT_EQ(costs.start.connections, 3 * others);  // for collectives, messages and notices of failures
    EXPECT_EQ(costs.small_sum.connections + costs.large_sum.connections, 0);
    EXPECT_EQ(std::pair(costs.small_sum.crossings, costs.small_sum.messages), std::pair(std::size_t{1}, others));
    EXPECT_EQ(std::pair(costs.large_sum.crossings, costs.large_sum.messages), std::pair(std::size_t{3}, 5 * others));
    heaps.push_back(costs.heap_bytes);
  }
  EXPECT_LT(heaps[1], heaps[0] + (9 * kib * (128 - 16)));
}

TEST(ManyRanks, RunOnMachinesOfDifferentSizesInAnyOrder) {
  on_ranks(
      150, [](int rank) { return rank * rank % 139; },
      [](Communicator& comm, std::barrier<>& meeting) {
        EXPECT_EQ(comm.machines(), 70);
        for (const std::size_t count : {5U, 100'003U}) check_all_reduce(comm, count);
        check_shards_and_roots(comm);
        check_neighbours(comm, meeting);

        std::vector<int> out(150, comm.rank());
        std::vector<int> in(150);
        all_to_all(comm, out, in);
        std::iota(out.begin(), out.end(), 0);
        EXPECT_EQ(in, out);

        const auto buffer = comm.allocate<int>(1);
        EXPECT_EQ(buffer.peer(comm.rank()), buffer.data());
        const int far = comm.machine_of(comm.rank()) == comm.machine_of(100) ? 101 : 100;
        expect_error<InvalidArgument>([&] { (void)buffer.peer(far); }, {"on another machine"});
        Communicator half = comm.split(comm.rank() % 2, -comm.rank()).value();
        EXPECT_EQ(half.rank(), (149 - comm.rank()) / 2);
        check_all_reduce(half, 9);
      });
}

TEST(ManyRanks, AreRefusedIfTooManyShareAMachine) {
  const auto nothing = [](Communicator& /*comm*/, std::barrier<>& /*meeting*/) {};
  for (const int here : {65, 66}) {
    expect_error<InvalidArgument>([&] { on_ranks(66, [&](int rank) { return rank / here; }, nothing); },
                                  {text("1 to 64 ranks on one machine, not ", here)});
  }
}

}  // namespace
}  // namespace peerheap::test
