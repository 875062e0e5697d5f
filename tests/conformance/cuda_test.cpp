// What only CUDA has: dependent launches, streams that are destroyed or captured together, and its kinds of memory.
#include <thread>

#include "conformance/gpu_kernels.hpp"
#include "conformance/harness.hpp"
#include "support/cuda_check.hpp"

namespace peerheap::test {
namespace {

using support::check_cuda;

TEST_P(OnGpu, FinishesItsOutputBeforeADependentKernelReadsIt) {
  on_ranks([](Rank& rank) {
    constexpr int count = 7168;
    const auto input = rank.comm.allocate<BFloat16>(count);
    const auto output = rank.comm.allocate<BFloat16>(count);
    const auto found = rank.ordinary<unsigned>(1);
    const auto consume = [&] {
      launch_count_nans(reinterpret_cast<std::uint16_t*>(output.data()), count, found.data(), rank.stream);
    };
    rank.fill(input, BFloat16{0x3F80});
    consume();
    rank.fill(found, 0U);
    rank.meet();
    const std::vector<Algorithm> algorithms = algorithms_of(Operation::all_reduce);
    const Work hundred = rank.prepare([&] {
      for (std::size_t i = 0; i < 100; ++i) {
        all_reduce(rank.comm, input, output, rank.stream, {.algorithm = algorithms.at(i % algorithms.size())});
        consume();
      }
    });
    for (int round = 0; round < rounds(200, 1000); ++round) hundred();
    rank.comm.synchronize(rank.stream);
    EXPECT_EQ(rank.read(found).front(), 0);
    consume();
    EXPECT_EQ(rank.read(found).front(), count) << "the consumer cannot see a NaN";
  });
}

TEST_P(OnGpu, OrdersTwoStreamsInsideOneCapture) {
  on_ranks([](Rank& rank) {
    const std::array streams{rank.stream.cuda(), rank.processor.new_stream().cuda()};
    const auto array = rank.ordinary<int>(5000);
    cudaEvent_t event = nullptr;
    check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    const auto follow = [&](cudaStream_t later, cudaStream_t earlier) {
      check_cuda(cudaEventRecord(event, earlier));
      check_cuda(cudaStreamWaitEvent(later, event));
    };
    const Work graph = rank.processor.capture([&] {
      follow(streams[1], streams[0]);
      for (std::size_t i = 0; i < 20; ++i) all_reduce(rank.comm, array, array, streams.at(i % 2));
      follow(streams[0], streams[1]);
    });
    rank.meet();
    for (int round = 1; round < 20; ++round) {
      rank.fill(array, round);
      graph();
      rank.comm.synchronize(rank.stream);
      ASSERT_THAT(rank.read(array), testing::Each(round << 20));
    }
    check_cuda(cudaEventDestroy(event));
  });
}

TEST_P(OnGpu, OutlivesTheStreamsThatItWasGiven) {
  on_ranks([](Rank& rank) {
    const auto array = rank.comm.allocate<int>(10);
    rank.fill(array, 1);
    for (int round = 0; round < 4; ++round) {
      cudaStream_t stream = nullptr;
      check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
      all_reduce(rank.comm, array, array, stream);
      signal(rank.comm, rank.next, 0, stream);
      check_cuda(cudaStreamDestroy(stream));
    }
    rank.comm.synchronize();
    EXPECT_THAT(rank.read(array), testing::Each(16));
  });
}

TEST_P(OnGpu, TakesMemoryFromAPoolOrAGraph) {
  on_ranks([](Rank& rank) {
    const auto result = rank.ordinary<int>(1000);
    rank.run([&] {
      void* data = nullptr;
      check_cuda(cudaMallocAsync(&data, result.size_bytes(), rank.stream.cuda()));
      rank.processor.enqueue_fill(data, 1, result.size_bytes());
      rank.meet();
      all_reduce(rank.comm, {data, result.size(), DataType::int32}, result, rank.stream);
      check_cuda(cudaFreeAsync(data, rank.stream.cuda()));
    });
    EXPECT_THAT(rank.read(result), testing::Each(0x02020202));
  });
}

TEST_P(OnGpu, RefusesMemoryThatItsProcessorCannotReach) {
  on_ranks([](Rank& rank) {
    std::vector<int> on_host(100);
    const auto on_gpu = rank.ordinary<int>(100);
    const auto buffer = rank.comm.allocate<int>(100);
    const auto refuses = [&](const Work& call, const char* phrase) {
      expect_error<InvalidArgument>([&] { rank.run(call); }, {phrase});
    };
    refuses([&] { all_reduce(rank.comm, on_gpu, on_host, rank.stream); }, "output is host memory");
    refuses([&] { put(rank.comm, buffer, on_host, 0, rank.stream); }, "src is host memory");
    refuses([&] { all_reduce(rank.comm, {on_gpu.data(), 1000}, {on_gpu.data(), 1000}, rank.stream); },
            "past the end of its allocation");
    expect_error<InvalidArgument>([&] { (void)rank.processor.capture([&] { rank.comm.synchronize(rank.stream); }); },
                                  {"cannot be captured"});

    auto on_cpu = Communicator::from_threads(ThreadRanks(1), 0, {.memory = Memory::host});
    expect_error<InvalidArgument>([&] { all_reduce(on_cpu, on_gpu, on_host); }, {"input is GPU memory"});
    rank.run([&] { barrier(rank.comm, rank.stream); });
  });
}

TEST_P(OnGpu, WaitsForALatePeersMessagesWithOneBlock) {
  on_ranks([](Rank& rank) {
    const StreamRef other = rank.processor.new_stream();
    const auto array = rank.ordinary<std::byte>(32 * mib);
    const auto counts = rank.ordinary<unsigned>(6);
    rank.fill(counts, 0U);
    connect(rank.comm, rank.next);
    const auto census = [&](std::size_t at) {
      launch_census(&counts[at], other);
      rank.comm.synchronize(other);
    };
    const std::array parts{array.first(30 * mib), array.subspan(30 * mib, eager_limit), array.last(100)};
    const Work work = rank.prepare([&] {
      std::vector<Message> messages;
      messages.reserve(parts.size());
      for (const auto& part : parts) messages.push_back(rank.me == 0 ? Message(Recv{part, 1}) : Send{part, 0});
      batch(rank.comm, messages, rank.stream).wait(rank.stream);
    });
    rank.meet();
    if (rank.me == 0) {
      census(0);
      launch_load(reinterpret_cast<float*>(array.data()), mib, 100, rank.stream);
      std::this_thread::sleep_for(10ms);
      census(4);
      rank.comm.synchronize(rank.stream);
      work();
      std::this_thread::sleep_for(10ms);
      census(2);
    }
    rank.meet();
    if (rank.me == 1) work();
    rank.comm.synchronize(rank.stream);
    const std::vector found = rank.read(counts);
    if (rank.me == 0) {
      // A multiprocessor holds five of those, and two beside a block of ours. The request has a poller and a wait.
      EXPECT_GE(found[3] + 9, found[1]) << "the wait holds a grid";
      EXPECT_LT(found[5] + 9, found[1]) << "the census cannot see another kernel";
    }
  });
}

TEST_P(OnGpu, LetsTheDeviceSynchronizeAndFreeWhileAReceiveIsPending) {
  on_ranks([](Rank& rank) {
    const auto array = rank.ordinary<int>(100'000);
    rank.fill(array, rank.me);
    void* spare = nullptr;
    check_cuda(cudaMalloc(&spare, 8 * mib));
    rank.meet();
    const Request request = rank.me == 0 ? irecv(rank.comm, array, 1, 0, rank.stream) : Request();
    std::this_thread::sleep_for(30ms);
    check_cuda(cudaDeviceSynchronize());
    check_cuda(cudaFree(spare));
    rank.meet();
    if (rank.me == 1) send(rank.comm, array, 0, 0, rank.stream);
    rank.run_alone([&] { request.wait(rank.stream); });
    EXPECT_THAT(rank.read(array), testing::Each(1));
  });
}

TEST_P(OnGpu, KeepsARequestAndItsWaitInOneCapture) {
  on_ranks([](Rank& rank) {
    const auto array = rank.ordinary<int>(3);
    const auto marker = rank.ordinary<int>(1);
    rank.fill(array, rank.me);
    const std::array<Message, 2> exchange{Send{array.first(1), rank.next}, Recv{array.last(1), rank.next}};
    Request request = batch(rank.comm, exchange, rank.stream);
    rank.comm.synchronize();
    rank.meet();
    expect_error<InvalidArgument>([&] { (void)rank.processor.capture([&] { request.wait(rank.stream); }); },
                                  {"both a request and its wait"});
    rank.meet();
    // With work in between, the graph has two branches.
    const Work graph = rank.processor.capture([&] {
      request = batch(rank.comm, exchange, rank.stream);
      rank.processor.enqueue_fill(marker.data(), 1, sizeof(int));
      request.wait(rank.stream);
      rank.processor.enqueue_copy(&array[1], &array[2], sizeof(int));
    });
    expect_error<InvalidArgument>([&] { request.wait(rank.stream); }, {"both a request and its wait"});
    expect_error<InvalidArgument>([&] { (void)request.done(); }, {"a graph's"});
    for (int round = 0; round < 3; ++round) {
      rank.fill(array, rank.me + round);
      rank.meet();
      rank.run_alone(graph);
      EXPECT_THAT(rank.read(array), testing::ElementsAre(rank.me + round, rank.next + round, rank.next + round));
    }
    EXPECT_EQ(rank.read(marker).front(), 0x01010101);
  });
}

TEST_P(OnGpu, GivesItsMemoryBack) {
  const auto free_bytes = [] {
    std::size_t free = 0;
    std::size_t total = 0;
    check_cuda(cudaMemGetInfo(&free, &total));
    return free;
  };
  std::vector<std::size_t> at_start;  // when the other rank's last life is over too
  for (int life = 0; life < 6; ++life) {
    on_ranks([&](Rank& rank) {
      if (rank.me == 0) at_start.push_back(free_bytes());
      rank.meet();
      connect(rank.comm, rank.next);
      (void)rank.comm.allocate<std::byte>(64 * mib);
    });
  }
  if (at_start.empty()) return;  // the process of another rank
  EXPECT_GE(at_start.back() + (16 * mib), at_start.at(1));
}

}  // namespace
}  // namespace peerheap::test
