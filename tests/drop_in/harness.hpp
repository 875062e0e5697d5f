// Ranks as threads of a program that knows only NCCL's header. It runs on whichever libnccl.so.2 the loader finds.
#pragma once

#include <dlfcn.h>
#include <gtest/gtest.h>
#include <nccl.h>

#include <barrier>
#include <functional>
#include <source_location>
#include <thread>

#include "base/data_types.hpp"
#include "exec/cuda/gpu.hpp"
#include "peerheap/local.hpp"
#include "support/processor.hpp"
#include "support/reference.hpp"

namespace peerheap::drop_in {

using Values = std::vector<double>;

inline bool is_drop_in() { return dlsym(RTLD_DEFAULT, "peerheapIsDropIn") != nullptr; }

inline testing::AssertionResult gives(ncclResult_t result, ncclResult_t expected, const std::string& words = "") {
  const std::string last = result != ncclSuccess ? ncclGetLastError(nullptr) : "";
  if (result == expected && (!is_drop_in() || last.find(words) != std::string::npos))
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << ncclGetErrorString(result) << ": " << last;
}

inline void ok(ncclResult_t result, std::source_location place = std::source_location::current()) {
  EXPECT_TRUE(gives(result, ncclSuccess)) << "in line " << place.line() << " of " << place.file_name();
}

/// The state in which a non-blocking communicator comes to rest.
inline ncclResult_t settled(ncclComm_t comm) {
  ncclResult_t state = ncclInProgress;
  while (ncclCommGetAsyncError(comm, &state) == ncclSuccess && state == ncclInProgress)
    std::this_thread::sleep_for(os::Duration(1));
  return state;
}

struct Array {
  [[nodiscard]] void* at(std::size_t index) const { return data + (index * size_of(type)); }

  std::byte* data;
  std::size_t count;
  DataType type;
};

struct Rank {
  Rank(int own, int ranks)
      : me(own), size(ranks), gpu(current_gpu() ? std::optional(own % exec::gpu_count()) : std::nullopt) {
    make_current();
    processor = support::Processor::make(gpu);
    stream = processor->stream().cuda();
  }

  void make_current() const {
    if (gpu) set_current_gpu(*gpu);
  }

  /// Not aligned beyond its elements.
  [[nodiscard]] Array array(const Values& values, DataType type = DataType::float32) const {
    const Array made{processor->allocate((values.size() + 1) * size_of(type)) + size_of(type), values.size(), type};
    write(made, values);
    return made;
  }

  void write(const Array& array, const Values& values) const {
    processor->write(array.data, support::from_doubles(array.type, values));
  }

  [[nodiscard]] Values read(const Array& array) const {
    return support::to_doubles(array.type, processor->read(array.data, array.count * size_of(array.type)));
  }

  /// Of each rank's number plus one.
  [[nodiscard]] double sum_over(ncclComm_t other) const {
    const Array x = array({me + 1.0});
    ok(ncclAllReduce(x.data, x.data, 1, ncclFloat, ncclSum, other, stream));
    return read(x).front();
  }

  int me;
  int size;
  std::optional<int> gpu;
  std::unique_ptr<support::Processor> processor;
  cudaStream_t stream;
  ncclUniqueId id{};
  ncclComm_t comm = nullptr;
  std::barrier<>* all = nullptr;
};

/// A communicator that is left in `rank.comm` is destroyed.
inline void on_threads(int size, const std::function<void(Rank&)>& work) {
  ncclUniqueId id{};
  ok(ncclGetUniqueId(&id));
  std::barrier<> all(size);
  std::vector<std::jthread> threads;
  threads.reserve(static_cast<std::size_t>(size));
  for (int me = 0; me < size; ++me) {
    threads.emplace_back([&, me] {
      Rank rank(me, size);
      rank.id = id;
      rank.all = &all;
      work(rank);
      all.arrive_and_wait();
      ok(ncclCommDestroy(rank.comm));
      all.arrive_and_wait();
    });
  }
}

inline void on_ranks(int size, const std::function<void(Rank&)>& work) {
  on_threads(size, [&](Rank& rank) {
    ASSERT_TRUE(gives(ncclCommInitRank(&rank.comm, size, rank.id, rank.me), ncclSuccess));
    work(rank);
  });
}

}  // namespace peerheap::drop_in
