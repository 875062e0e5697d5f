// What is particular to `nccl` memory. The rest of the suite runs on it too.
#include "conformance/find_in_nccl.hpp"
#include "conformance/harness.hpp"
#include "nccl/comm.hpp"
#include "runtime/context.hpp"

namespace peerheap::test {
namespace {

bool comes_to_hold(int comms) {
  return os::poll_for(10s, [&] {
    return find_in_nccl<int()>("fakeNcclComms")() == comms && find_in_nccl<int()>("fakeNcclWindows")() == 0;
  });
}

TEST_P(OnNccl, MixesNcclsCollectivesWithOursOnOneBuffer) {
  on_ranks([](Rank& rank) {
    constexpr std::size_t count = 1000;
    const auto all = rank.comm.allocate<int>(count * static_cast<std::size_t>(rank.size));
    const auto own = all.slice(count * static_cast<std::size_t>(rank.me), count);
    rank.fill(all, rank.me + 1);
    rank.run([&] {
      all_reduce(rank.comm, all, all, rank.stream, {.op = ReduceOp::max});
      memset32(rank.comm, {reinterpret_cast<std::uint32_t*>(own.data()), count}, 0,
               10U * static_cast<unsigned>(rank.me), 1, rank.stream);
      if (!GetParam().on_gpu) rank.comm.synchronize(rank.stream);
      EXPECT_EQ(nccl::library().ncclAllGather(own.data(), all.data(), own.size_bytes(), nccl::uint8_type,
                                              nccl_comm(rank.comm), rank.stream.cuda()),
                nccl::success);
      all_reduce(rank.comm, all, all, rank.stream);
    });
    std::vector<int> expected(all.size(), rank.size * rank.size);
    for (int peer = 0; peer < rank.size; ++peer)
      expected[count * static_cast<std::size_t>(peer)] = 10 * peer * rank.size;
    EXPECT_EQ(rank.read(all), expected);
  });
}

TEST_P(OnNccl, GivesTheWindowAndOffsetOfEitherAddress) {
  on_ranks([](Rank& rank) {
    const auto first = rank.comm.allocate<int>(1000);
    const auto second = rank.comm.allocate<int>(1000);
    const auto large = rank.comm.allocate<int>(8 * mib);
    const NcclWindow start = nccl_window(rank.comm, first.data());
    const NcclWindow inside = nccl_window(rank.comm, second.data() + 7);
    EXPECT_EQ(start.window, inside.window);
    EXPECT_EQ(inside.offset - start.offset, bytes_between(first.data(), second.data() + 7));
    EXPECT_EQ(nccl_window(rank.comm, second.peer(rank.next) + 7).offset, inside.offset);
    EXPECT_NE(nccl_window(rank.comm, large.data()).window, start.window);
    if (const auto ask = nccl::library().ncclGetLsaDevicePointer) {
      void* theirs = nullptr;
      EXPECT_EQ(ask(inside.window, inside.offset, rank.next, &theirs), nccl::success);
      EXPECT_EQ(theirs, second.peer(rank.next) + 7);
    }
    expect_error<InvalidArgument>([&] { nccl_window(rank.comm, rank.ordinary<int>(1).data()); },
                                  {"not in symmetric memory"});
  });
}

TEST_P(OnNccl, JoinsThroughANcclCommunicatorThatGoesFirst) {
  on_ranks([this](Rank& rank) {
    Communicator second = from_nccl(nccl_comm(rank.comm), options);
    EXPECT_EQ(std::tuple(second.rank(), second.size(), second.gpu()), std::tuple(rank.me, rank.size, rank.comm.gpu()));
    rank.comm.close();
    const auto x = second.allocate<int>(100);
    rank.fill(x, 2);
    all_reduce(second, x, x, rank.stream);
    second.synchronize(rank.stream);
    second.close();
    EXPECT_THAT(rank.read(x), testing::Each(2 * rank.size));
    expect_error<InvalidArgument>([&] { from_nccl(nullptr); }, {"null"});
  });
}

TEST_P(OnNccl, RefusesHeadersThatTheLibraryWouldMisread) {
  on_ranks([](Rank& rank) {
    const int version = nccl::library().version;
    const auto make = [&](int wish, int header_version) {
      std::array<int, 2> made{};
      detail::make_nccl_device_comm(rank.comm, &wish, header_version, made.data(), sizeof(made));
      return made;
    };
    for (const int header : {version + 100, version == 22809 ? 22807 : 22809})
      expect_error<InvalidArgument>([&] { make(1, rank.me == 0 ? header : version); },
                                    {"built with NCCL", nccl::version_text(header)});
    if (GetParam().on_gpu) return;  // example-nccl-kernel makes a real one
    expect_error<InvalidArgument>([&] { make(rank.me == 0 ? -1 : 1, version); }, {"cannot make a device communicator"});
    EXPECT_EQ(make(5, version), (std::array{5, rank.me}));
  });
}

TEST_P(OnNccl, TakesNcclsAsynchronousErrorsForItsOwnAndKeepsTheHandleForGraphs) {
  if (GetParam().on_gpu) GTEST_SKIP() << "real NCCL cannot be told to fail";
  std::vector<ncclComm*> handles(static_cast<std::size_t>(GetParam().ranks));
  on_ranks([&](Rank& rank) {
    ncclComm* handle = handles[static_cast<std::size_t>(rank.me)] = nccl_comm(rank.comm);
    rank.meet();
    if (rank.me == 0) find_in_nccl<void(ncclComm*)>("fakeNcclFail")(handle);
    expect_error<Error>([&] { rank.run([&] { wait_signal(rank.comm, rank.next, 0, rank.stream); }); },
                        {"NCCL has failed on rank 0", "remote process exited"});
    rank.meet();
  });
  ASSERT_TRUE(comes_to_hold(ranks_here()));
  nccl::wait_for_background();
  ASSERT_TRUE(comes_to_hold(ranks_here()));
  for (ncclComm* handle : handles) {
    if (handle != nullptr) nccl::library().ncclCommAbort(handle);
  }
}

TEST_P(TwoRanks, GivesNcclLongerThanTheDeadlineToStart) {
  if (GetParam().memory != Memory::nccl || GetParam().on_gpu) GTEST_SKIP() << "it needs the stand-in for NCCL";
  options.timeout = 1s;
  const auto starts_in = find_in_nccl<void(int)>("fakeNcclStartsIn");
  starts_in(1200);
  on_ranks([](Rank& rank) {
    const auto x = rank.ordinary<int>(1);
    rank.fill(x, 3);
    rank.run([&] { all_reduce(rank.comm, x, x, rank.stream); });
    EXPECT_THAT(rank.read(x), testing::Each(6));
  });
  starts_in(0);
}

TEST_P(OnNccl, GivesEverythingBackWhateverGoesLast) {
  if (GetParam().on_gpu) GTEST_SKIP() << "real NCCL does not count what it holds";
  on_ranks([&](Rank& rank) {
    Buffer<int> kept;
    for (std::size_t round = 0; round < 12; ++round) {
      // Ranks let go at different times, and each size needs a new window.
      Buffer<int> fresh = rank.comm.allocate<int>((round + 1) * mib);
      if (round % static_cast<std::size_t>(rank.size + 1) == static_cast<std::size_t>(rank.me)) kept = std::move(fresh);
    }
    rank.meet();
    EXPECT_LT(find_in_nccl<int()>("fakeNcclWindows")(), 9 * ranks_here());
    rank.meet();
    rank.comm.close();
    rank.fill(kept, 3);
    EXPECT_THAT(rank.read(kept), testing::Each(3));
  });
  EXPECT_TRUE(comes_to_hold(0));
}

TEST_P(TwoRanks, HasNcclsHandlesOnlyOnItsMemory) {
  on_ranks([](Rank& rank) {
    if (GetParam().memory != Memory::nccl)
      return (void)expect_error<InvalidArgument>([&] { nccl_comm(rank.comm); }, {"needs nccl"});
    EXPECT_EQ(nccl::Comm::borrow(nccl_comm(rank.comm))->rank(), rank.me);
  });
}

}  // namespace
}  // namespace peerheap::test
