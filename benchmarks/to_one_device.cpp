// Times merge_pooled_embeddings on FBGEMM's shapes, and the check of peer access. The inputs are spread over all GPUs.
// It has no shortcut for an input that is on the target already, so one GPU runs the same kernel as several.
// Prints JSON.
#include <algorithm>
#include <chrono>
#include <cstdio>

#include "base/sizes.hpp"
#include "exec/cuda/gpu.hpp"
#include "peer/gathers.hpp"
#include "peer/real_gpus.hpp"
#include "peerheap/peerheap.hpp"
#include "report.hpp"
#include "support/cuda_check.hpp"
#include "support/processor.hpp"

namespace {

using namespace peerheap;
using support::Bytes;
using support::check_cuda;
using support::Processor;
using support::Work;

template <class Time>
double median_of(Time time) {
  std::array<double, 11> runs{};
  for (double& run : runs) run = time();
  std::ranges::sort(runs);
  return runs[runs.size() / 2];
}

class Merge {
 public:
  Merge(const std::vector<std::unique_ptr<Processor>>& gpus, std::size_t count, std::size_t rows, std::size_t columns)
      : target_(*gpus.front()),
        row_bytes_(columns * 2),
        expected_(count * rows * row_bytes_),
        output_{target_.allocate(expected_.size()), 0, DataType::float16, rows, count * columns} {
    for (const auto& gpu : gpus) streams_.push_back(gpu->stream());
    for (std::size_t i = 0; i < count; ++i) {
      const Bytes values = support::Sample::alone(DataType::float16, rows * columns, i).input;
      std::byte* data = gpus[i % gpus.size()]->allocate(values.size());
      gpus[i % gpus.size()]->write(data, values);
      inputs_.push_back({data, static_cast<int>(i % gpus.size()), DataType::float16, rows, columns});
      for (std::size_t row = 0; row < rows; ++row)
        std::copy_n(&values[row * row_bytes_], row_bytes_, &expected_[((row * count) + i) * row_bytes_]);
    }
  }

  Json race() {
    std::byte* plain = target_.allocate(expected_.size());
    target_.write(plain, expected_);
    const double copy = time([&] { target_.enqueue_copy(output_.data, plain, expected_.size()); });
    const double ours = time([&] { merge_pooled_embeddings(inputs_, output_.rows, output_, 1, streams_); });
    const double each = time([&] {
      for (std::size_t i = 0; i < inputs_.size(); ++i) {
        check_cuda(cudaMemcpy2DAsync(static_cast<std::byte*>(output_.data) + (i * row_bytes_), output_.pitch * 2,
                                     inputs_[i].data, row_bytes_, row_bytes_, output_.rows, cudaMemcpyDefault,
                                     target_.stream().cuda()));
      }
    });
    return Json::object({{"merge", text(inputs_.size(), " of [", output_.rows, ", ", row_bytes_ / 2, "]")},
                         {"microseconds", ours},
                         {"copy_microseconds", copy},
                         {"memcpy_2d_microseconds", each}});
  }

 private:
  /// Of eager calls, so the host's time counts where it is the longer.
  double time(const Work& call) {
    constexpr int calls = 10;
    target_.enqueue_fill(output_.data, 0xFF, expected_.size());
    const double microseconds = median_of([&] {
      call();
      return target_.time([&] {
        for (int i = 0; i < calls; ++i) call();
      }) / calls;
    });
    if (target_.read(static_cast<const std::byte*>(output_.data), expected_.size()) != expected_)
      throw std::runtime_error("a result is wrong");
    return microseconds;
  }

  Processor& target_;
  std::size_t row_bytes_;
  Bytes expected_;
  MatrixRef output_;
  std::vector<ConstMatrixRef> inputs_;
  std::vector<StreamRef> streams_;
};

Json time_check(const char* name, const std::function<bool()>& check) {
  constexpr int calls = 2000;
  const double microseconds = median_of([&] {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < calls; ++i) {
      if (!check()) throw std::runtime_error("these GPUs have no link");
    }
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() / calls;
  });
  return Json::object({{"check", name}, {"microseconds", microseconds}});
}

void run() {
  if (exec::gpu_count() == 0) throw std::runtime_error(exec::why_no_gpu());
  std::vector<std::unique_ptr<Processor>> gpus(static_cast<std::size_t>(exec::gpu_count()));
  for (int gpu = exec::gpu_count(); gpu-- > 0;) gpus[static_cast<std::size_t>(gpu)] = Processor::make(gpu);
  std::vector<Json> results{Merge(gpus, 8, 1024, 30'000).race(), Merge(gpus, 400, 128, 64).race()};

  test::RealGpus memory;
  const int peer = exec::gpu_count() - 1;
  const auto range = [&](const char* name, test::Allocator allocator, std::size_t bytes) {
    results.push_back(time_check(
        name, [bytes, data = memory.allocate(allocator, peer, bytes)] { return enable_peer_access(0, data, bytes); }));
  };
  results.push_back(time_check("a GPU", [&] { return enable_peer_access(0, peer); }));
  range("a range from cudaMalloc", test::Allocator::malloc, 8 * mib);
  range("a range from a pool", test::Allocator::pool, 8 * mib);
  range("one mapping of virtual memory", test::Allocator::virtual_memory, 2 * mib);
  range("four mappings", test::Allocator::virtual_memory, 8 * mib);
  print_report({text(gpus.size(), " of ", gpus.front()->name())}, results);
}

}  // namespace

int main() {
  try {
    run();
    return 0;
  } catch (const std::exception& error) {
    (void)std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
