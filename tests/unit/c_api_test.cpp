// The C API's constants, ways to join and errors. conformance/c_api_test.cpp has its operations.
#include "c_api.hpp"

#include <cstring>
#include <thread>

#include "peerheap/peerheap.hpp"

namespace peerheap::test {
namespace {

constexpr peerheap_status refused = PEERHEAP_INVALID_ARGUMENT;

peerheap_comm_options on_the_cpu(std::int64_t timeout_ms = 30'000) {
  peerheap_comm_options options{};
  options.timeout_ms = timeout_ms;
  options.memory = PEERHEAP_MEMORY_HOST;
  options.on_error = [](const peerheap_error*, void*) {};
  return options;
}

void on_c_ranks(int size, const peerheap_comm_options& options, const std::function<void(peerheap_comm*, int)>& test) {
  peerheap_thread_ranks* ranks = nullptr;
  ASSERT_TRUE(succeeds(peerheap_thread_ranks_create(size, &ranks)));
  std::vector<std::jthread> threads;
  threads.reserve(static_cast<std::size_t>(size));
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      peerheap_comm* comm = nullptr;
      ASSERT_TRUE(succeeds(peerheap_comm_from_threads(ranks, rank, &options, &comm)));
      test(comm, rank);
      EXPECT_TRUE(succeeds(peerheap_comm_close(comm)));
      peerheap_comm_destroy(comm);
    });
  }
  threads.clear();
  peerheap_thread_ranks_destroy(ranks);
}

std::pair<int, int> rank_and_size(const peerheap_comm* comm) {
  peerheap_comm_info info{};
  EXPECT_TRUE(succeeds(peerheap_comm_get_info(comm, &info)));
  EXPECT_EQ(std::tuple(info.machines, info.gpu, info.memory), std::tuple(1, -1, PEERHEAP_MEMORY_HOST));
  return {info.rank, info.size};
}

/// The constants are in the order of `names`, and the enum has no other value.
template <class Enum>
void expect_constants(const std::vector<int>& constants, const std::string& names) {
  std::string spelled;
  for (const int constant : constants) spelled += to_string(static_cast<Enum>(constant)) + std::string(" ");
  EXPECT_EQ(spelled + to_string(static_cast<Enum>(constants.size())), names + " unknown");
}

TEST(CApi, HasAConstantForEachEnumerator) {
  expect_constants<DataType>(
      {PEERHEAP_BYTE, PEERHEAP_FLOAT16, PEERHEAP_BFLOAT16, PEERHEAP_FLOAT32, PEERHEAP_FLOAT64, PEERHEAP_INT32,
       PEERHEAP_INT64, PEERHEAP_INT8, PEERHEAP_INT16, PEERHEAP_UINT8, PEERHEAP_UINT16, PEERHEAP_UINT32, PEERHEAP_UINT64,
       PEERHEAP_FLOAT8_E4M3FN, PEERHEAP_FLOAT8_E5M2, PEERHEAP_COMPLEX64, PEERHEAP_COMPLEX128},
      "byte float16 bfloat16 float32 float64 int32 int64 int8 int16 uint8 uint16 uint32 uint64 float8_e4m3fn "
      "float8_e5m2 complex64 complex128");
  expect_constants<ReduceOp>({PEERHEAP_SUM, PEERHEAP_AVERAGE, PEERHEAP_MIN, PEERHEAP_MAX, PEERHEAP_PRODUCT},
                             "sum average min max product");
  expect_constants<Algorithm>({PEERHEAP_ALGORITHM_AUTOMATIC, PEERHEAP_PUSH, PEERHEAP_ONE_SHOT, PEERHEAP_TWO_SHOT,
                               PEERHEAP_PIPELINED, PEERHEAP_RING},
                              "automatic push one_shot two_shot pipelined ring");
  static_assert(ReduceOrder{PEERHEAP_ORDER_BY_RANK} == ReduceOrder::by_rank &&
                ReduceOrder{PEERHEAP_ORDER_ANY} == ReduceOrder::any);
  expect_constants<Memory>({PEERHEAP_MEMORY_AUTOMATIC, PEERHEAP_MEMORY_CUDA, PEERHEAP_MEMORY_PINNED,
                            PEERHEAP_MEMORY_HOST, PEERHEAP_MEMORY_NCCL},
                           "automatic cuda pinned host nccl");
  expect_constants<Boundary>({PEERHEAP_KEEP, PEERHEAP_ZERO, PEERHEAP_PERIODIC}, "keep zero periodic");
  EXPECT_EQ(peerheap_api_version(), PEERHEAP_API_VERSION);
  EXPECT_STREQ(peerheap_version(), version());
}

TEST(CApi, JoinsAloneAndThroughAnAllGatherThatMayFail) {
  const peerheap_comm_options options = on_the_cpu();
  peerheap_comm* comm = nullptr;
  ASSERT_TRUE(succeeds(peerheap_comm_from_env(&options, &comm)));
  EXPECT_EQ(rank_and_size(comm), std::pair(0, 1));
  peerheap_comm_destroy(comm);

  const auto gather = [](const void* mine, void* all, size_t bytes, void* code) {
    std::memcpy(all, mine, bytes);
    return *static_cast<int*>(code);
  };
  int code = 0;
  ASSERT_TRUE(succeeds(peerheap_comm_from_all_gather(0, 1, gather, &code, &options, &comm)));
  peerheap_comm_destroy(comm);
  code = 17;
  expect_failure(peerheap_comm_from_all_gather(0, 2, gather, &code, &options, &comm), PEERHEAP_SYSTEM_ERROR,
                 "returned 17");
  EXPECT_EQ(comm, nullptr);
}

TEST(CApi, SplitsAndGivesNothingForANegativeColour) {
  on_c_ranks(3, on_the_cpu(), [](peerheap_comm* comm, int rank) {
    peerheap_comm* child = comm;
    ASSERT_TRUE(succeeds(peerheap_comm_split(comm, rank == 1 ? -1 : 4, -rank, &child)));
    ASSERT_EQ(child == nullptr, rank == 1);
    if (child == nullptr) return;
    EXPECT_EQ(rank_and_size(child), std::pair(1 - (rank / 2), 2));
    int machine = -1;
    EXPECT_TRUE(succeeds(peerheap_comm_machine_of(child, 1, &machine)));
    EXPECT_EQ(machine, 0);
    peerheap_comm_destroy(child);
  });
}

TEST(CApi, ReportsAMismatchToTheCallerAndTheHandler) {
  std::atomic<int> reports = 0;
  peerheap_comm_options options = on_the_cpu();
  options.user = &reports;
  options.on_error = [](const peerheap_error* error, void* count) {
    EXPECT_EQ(error->status, PEERHEAP_MISMATCH) << error->message;
    ++*static_cast<std::atomic<int>*>(count);
  };
  on_c_ranks(2, options, [](peerheap_comm* comm, int rank) {
    EXPECT_EQ(peerheap_last_error()->status, PEERHEAP_SUCCESS);  // each thread has its own
    int x = 0;
    expect_failure(
        peerheap_all_reduce(comm, &x, &x, 1, PEERHEAP_INT32, rank == 0 ? PEERHEAP_SUM : PEERHEAP_MAX, nullptr, nullptr),
        PEERHEAP_MISMATCH, "max of 1 int32");
    EXPECT_STREQ(peerheap_last_error()->operation, "all_reduce");
    EXPECT_EQ(peerheap_last_error()->sequence, 1);
  });
  EXPECT_EQ(reports, 2);
}

TEST(CApi, NamesALostRankAndShrinks) {
  on_c_ranks(3, on_the_cpu(), [](peerheap_comm* comm, int rank) {
    if (rank == 1) return;
    expect_failure(peerheap_barrier(comm, nullptr), PEERHEAP_PEER_LOST, "rank 1 left");
    EXPECT_EQ(peerheap_last_error()->rank, 1);
    peerheap_comm* survivors = nullptr;
    ASSERT_TRUE(succeeds(peerheap_comm_shrink(comm, 0, &survivors)));
    EXPECT_EQ(rank_and_size(survivors), std::pair(rank / 2, 2));
    peerheap_comm_destroy(survivors);
  });
}

TEST(CApi, TimesOutAndRunsOutOfMemory) {
  on_c_ranks(1, on_the_cpu(200), [](peerheap_comm* comm, int) {
    peerheap_buffer* buffer = nullptr;
    expect_failure(peerheap_buffer_create(comm, std::size_t{1} << 40, &buffer), PEERHEAP_OUT_OF_MEMORY, "allocate");
    int x = 0;
    expect_failure(peerheap_recv(comm, &x, 1, PEERHEAP_INT32, 0, 0, nullptr), PEERHEAP_TIMEOUT, "after 0.2 s");
  });
}

TEST(CApi, RunsTasksInACpuStreamsOrder) {
  peerheap_stream stream = nullptr;
  ASSERT_TRUE(succeeds(peerheap_cpu_stream_create(&stream)));
  int value = 1;
  EXPECT_TRUE(succeeds(peerheap_cpu_stream_enqueue(stream, [](void* it) { *static_cast<int*>(it) += 2; }, &value)));
  EXPECT_TRUE(succeeds(peerheap_cpu_stream_enqueue(stream, [](void* it) { *static_cast<int*>(it) *= 5; }, &value)));
  expect_failure(peerheap_cpu_stream_enqueue(stream, nullptr, nullptr), refused, "task is NULL");
  EXPECT_TRUE(succeeds(peerheap_cpu_stream_synchronize(stream)));
  EXPECT_EQ(value, 15);

  EXPECT_TRUE(succeeds(
      peerheap_cpu_stream_enqueue(stream, [](void*) { throw std::runtime_error(std::string(5000, 'x')); }, nullptr)));
  EXPECT_EQ(peerheap_cpu_stream_synchronize(stream), PEERHEAP_SYSTEM_ERROR);
  EXPECT_EQ(peerheap_last_error()->message, std::string(4095, 'x'));
  peerheap_cpu_stream_destroy(stream);
  for (const std::uintptr_t of_cuda : {0U, 1U, 2U, 4096U})
    expect_failure(peerheap_cpu_stream_synchronize(reinterpret_cast<peerheap_stream>(of_cuda)), refused,
                   "is no CPU stream");
}

TEST(CApi, RefusesBadArgumentsAndStaysUsable) {
  on_c_ranks(2, on_the_cpu(), [](peerheap_comm* comm, int) {
    std::array<int, 4> x{};
    constexpr peerheap_dtype type = PEERHEAP_INT32;
    const auto sum = [&](peerheap_comm* on, peerheap_dtype dtype, peerheap_reduce_op op, peerheap_algorithm algorithm) {
      const peerheap_collective_options options{algorithm, 0, PEERHEAP_ORDER_BY_RANK};
      return peerheap_all_reduce(on, x.data(), x.data(), 1, dtype, op, nullptr, &options);
    };
    expect_failure(sum(nullptr, type, 0, 0), refused, "peerheap_all_reduce: comm is NULL");
    for (const int wrong : {-1, 99, 256, 259}) {
      expect_failure(sum(comm, wrong, 0, 0), refused, "no valid data type");
      expect_failure(sum(comm, type, wrong, 0), refused, "op is not");
      expect_failure(sum(comm, type, 0, wrong), refused, "algorithm is not");
    }
    // Both would wrap round to 2 elements in all.
    const std::array<std::size_t, 2> counts{SIZE_MAX, 3};
    EXPECT_EQ(peerheap_all_gather_v(comm, x.data(), &x[2], counts.data(), type, nullptr, nullptr), refused);
    EXPECT_EQ(peerheap_all_to_all(comm, x.data(), &x[2], (SIZE_MAX / 2) + 2, type, nullptr, nullptr), refused);
    expect_failure(peerheap_all_gather_v(comm, x.data(), &x[2], nullptr, type, nullptr, nullptr), refused,
                   "counts is NULL");
    expect_failure(peerheap_isend(comm, x.data(), 1, type, 0, 0, nullptr, nullptr), refused,
                   "the last argument is NULL");

    peerheap_message message{};
    peerheap_request* request = nullptr;
    expect_failure(peerheap_batch(comm, &message, 1, nullptr, &request), refused, "direction");
    message.direction = PEERHEAP_SEND;
    message.up_to = true;
    expect_failure(peerheap_batch(comm, &message, 1, nullptr, &request), refused, "for receives");
    expect_failure(peerheap_request_wait(request, nullptr), refused, "request is NULL");

    const peerheap_field_layout shapeless{};
    const peerheap_halo_axis axis{2, 1, PEERHEAP_KEEP};
    peerheap_halo* halo = nullptr;
    expect_failure(peerheap_halo_create(comm, &shapeless, 1, &axis, 1, nullptr, &halo), refused, "has shape ()");
    EXPECT_TRUE(succeeds(sum(comm, type, PEERHEAP_SUM, PEERHEAP_PUSH)));
  });
  peerheap_comm_options options = on_the_cpu(-1);
  peerheap_comm* comm = nullptr;
  expect_failure(peerheap_comm_from_env(&options, &comm), refused, "timeout");
  options = on_the_cpu();
  options.gpu = 3;
  expect_failure(peerheap_comm_from_env(&options, &comm), refused, "has_gpu");
}

TEST(CApi, ChangesTheTimeoutAndChecksForAFailure) {
  on_c_ranks(2, on_the_cpu(), [](peerheap_comm* comm, int rank) {
    expect_failure(peerheap_comm_set_timeout(comm, 0), refused, "the timeout is 0 s");
    EXPECT_TRUE(succeeds(peerheap_comm_set_timeout(comm, 20)));
    if (rank == 0) {
      EXPECT_TRUE(succeeds(peerheap_comm_check(comm)));
      expect_failure(peerheap_barrier(comm, nullptr), PEERHEAP_TIMEOUT, "after 0.02 s");
    }
    while (peerheap_comm_check(comm) == PEERHEAP_SUCCESS) std::this_thread::yield();
    expect_failure(peerheap_comm_check(comm), PEERHEAP_TIMEOUT, "waiting for rank 1");
  });
}

TEST(CApi, LetsABindingInterruptAWait) {
  on_c_ranks(2, on_the_cpu(), [](peerheap_comm* comm, int rank) {
    const auto wait = [](void* user) { return peerheap_barrier(static_cast<peerheap_comm*>(user), nullptr); };
    const auto stop = [](void* user) { return peerheap_comm_abort(static_cast<peerheap_comm*>(user)) == 0; };
    expect_failure(peerheap_run_interruptibly(wait, nullptr, comm), refused, "should_stop is NULL");
    if (rank == 0) expect_failure(peerheap_run_interruptibly(wait, stop, comm), PEERHEAP_PEER_LOST, "rank 0 aborted");
    while (peerheap_comm_check(comm) == PEERHEAP_SUCCESS) std::this_thread::yield();
    expect_failure(peerheap_comm_check(comm), PEERHEAP_PEER_LOST, "rank 0 aborted");
  });
}

}  // namespace
}  // namespace peerheap::test
