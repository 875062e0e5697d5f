// A batch of iterations as one CUDA graph: halo exchange, stencil and all-reduce, with no host in between.
#include <stdexcept>

#include "solver.hpp"

namespace heat {
namespace {

constexpr unsigned tile_columns = 128;
constexpr unsigned tile_rows = 16;
static_assert(batch % 2 == 0, "a batch must end in the field that it began in");

void check(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

/// Also clears the word that the next iteration will gather its change in.
__global__ void relax(const float* now, float* next, unsigned rows, unsigned columns, float* change,
                      float* next_change) {
  const std::size_t pitch = columns + 2;
  const unsigned column = (blockIdx.x * tile_columns) + threadIdx.x + 1;
  float largest = 0;
  for (unsigned row = (blockIdx.y * tile_rows) + threadIdx.y + 1; row <= (blockIdx.y + 1) * tile_rows;
       row += blockDim.y) {
    if (row > rows || column > columns) continue;
    const std::size_t at = (row * pitch) + column;
    const float value = relaxed(now + at, pitch);
    largest = fmaxf(largest, fabsf(value - now[at]));
    next[at] = value;
  }
  // Floats that are not negative are in the order of their bits.
  const unsigned bits = __reduce_max_sync(0xFFFFFFFF, __float_as_uint(largest));
  if (threadIdx.x % 32 == 0 && bits > __float_as_uint(*change)) atomicMax(reinterpret_cast<unsigned*>(change), bits);
  if (blockIdx.x + blockIdx.y + threadIdx.x + threadIdx.y == 0) *next_change = 0;
}

class GpuSolver final : public Solver {
 public:
  GpuSolver(peerheap::Communicator& comm, const Block& block, Network network)
      : comm_(comm), network_(std::move(network)), count_((block.rows + 2) * block.pitch()) {
    std::vector<float> start = block.initial_field();
    start.resize((2 * count_) + 3);  // two fields, two changes and the residual
    float* memory = nullptr;
    check(cudaMalloc(&memory, start.size() * sizeof(float)));
    memory_.reset(memory);
    check(cudaMemcpyAsync(memory, start.data(), start.size() * sizeof(float), cudaMemcpyDefault, stream_));
    // NCCL, where it is the network, connects its peers in their first eager calls.
    network_.exchange_halos({memory, count_}, stream_);
    network_.find_largest(change(0), residual(), stream_);
    comm_.synchronize(stream_);
    capture(block);
  }

  float advance() override {
    check(cudaGraphLaunch(graph_.get(), stream_));
    comm_.synchronize(stream_);
    return read(residual(), 1).front();
  }

  [[nodiscard]] std::vector<float> field() const override { return read(memory_.get(), count_); }

 private:
  [[nodiscard]] float* change(int iteration) const { return memory_.get() + (2 * count_) + (iteration % 2); }
  [[nodiscard]] float* residual() const { return memory_.get() + (2 * count_) + 2; }

  void capture(const Block& block) {
    const auto rows = static_cast<unsigned>(block.rows);
    const auto columns = static_cast<unsigned>(block.columns);
    const dim3 tiles((columns + tile_columns - 1) / tile_columns, (rows + tile_rows - 1) / tile_rows);
    float* now = memory_.get();
    float* next = now + count_;
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeThreadLocal));
    for (int iteration = 0; iteration < batch; ++iteration, std::swap(now, next)) {
      network_.exchange_halos({now, count_}, stream_);
      relax<<<tiles, dim3(tile_columns, 4), 0, stream_>>>(now, next, rows, columns, change(iteration),
                                                          change(iteration + 1));
      check(cudaGetLastError());
      network_.find_largest(change(iteration), residual(), stream_);
    }
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    check(cudaStreamEndCapture(stream_, &graph));
    check(cudaGraphInstantiate(&executable, graph));
    graph_.reset(executable);
    check(cudaGraphDestroy(graph));
  }

  std::vector<float> read(const float* from, std::size_t count) const {
    std::vector<float> values(count);
    check(cudaMemcpyAsync(values.data(), from, count * sizeof(float), cudaMemcpyDefault, stream_));
    check(cudaStreamSynchronize(stream_));
    return values;
  }

  peerheap::Communicator& comm_;
  Network network_;
  std::size_t count_;
  cudaStream_t stream_ = cudaStreamPerThread;
  std::unique_ptr<float, decltype(&cudaFree)> memory_{nullptr, &cudaFree};
  std::unique_ptr<CUgraphExec_st, decltype(&cudaGraphExecDestroy)> graph_{nullptr, &cudaGraphExecDestroy};
};

}  // namespace

std::unique_ptr<Solver> make_gpu_solver(peerheap::Communicator& comm, const Block& block, Network network) {
  return std::make_unique<GpuSolver>(comm, block, std::move(network));
}

}  // namespace heat
