#include "exec/cuda/tasks.hpp"

#include <bit>
#include <climits>

#include "base/text.hpp"
#include "exec/cuda/gpu.hpp"
#include "exec/cuda/kernel_handles.hpp"
#include "kernel/kernels.hpp"
#include "peerheap/errors.hpp"

namespace peerheap::exec {
namespace {

unsigned attribute_of(const void* address, CUpointer_attribute wanted) {
  unsigned value = 0;
  void* answer = &value;
  check(driver().cuPointerGetAttributes(1, &wanted, &answer, reinterpret_cast<CUdeviceptr>(address)),
        "cannot examine an address");
  return value;
}

bool is_host_memory(const void* address) {
  return attribute_of(address, CU_POINTER_ATTRIBUTE_MEMORY_TYPE) == CU_MEMORYTYPE_HOST;
}

// For FirstUses, a task's kind is its index in Task, and these two come after those.
constexpr std::uint64_t kind_of_launch = std::variant_size_v<Task>;

/// CUDA may choose a copy's engine by its direction, shape and size.
std::uint64_t kind_of(const Copy& copy, bool to_host, bool from_host) {
  const std::uint64_t traits = (to_host ? 1U : 0U) | (from_host ? 2U : 0U) | (copy.slabs > 1 ? 4U : 0U);
  return kind_of_launch + 1 + traits + (8 * static_cast<std::uint64_t>(std::bit_width(copy.bytes * copy.slabs)));
}

}  // namespace

CudaTasks::CudaTasks(Executor& executor, bool dependent_launch, FirstUses& first_uses, SpareStream& spare_stream)
    : executor_(executor), dependent_launch_(dependent_launch), first_uses_(first_uses), spare_stream_(spare_stream) {
  for (const void* kernel : gpu_kernels()) {
    cudaFuncAttributes attributes{};
    const cudaError_t found = cudaFuncGetAttributes(&attributes, kernel);
    check(found, found == cudaErrorNoKernelImageForDevice || found == cudaErrorUnsupportedPtxVersion
                     ? "peerheap was built for another kind of GPU; build it on this machine, or set CUDAARCHS"
                     : "cannot load peerheap's kernels");
    check(cudaGetFuncBySymbol(&kernels_.emplace_back(), kernel), "cannot load peerheap's kernels");
    // Code that was compiled for an older GPU lacks the wait that makes a dependent launch safe.
    if (attributes.ptxVersion < 90) dependent_launch_ = false;
  }
}

void CudaTasks::prepare(const char* operation, const Task& task) {
  if (const auto* write = std::get_if<Write>(&task);
      write != nullptr && attribute_of(write->word, CU_POINTER_ATTRIBUTE_IS_MANAGED) != 0)
    throw InvalidArgument(text(operation, ": a stream cannot write a word of managed memory"), -1, operation);
  const auto* matmul = std::get_if<Matmul>(&task);
  if (matmul == nullptr) return;
  if (!blas_) blas_ = std::make_unique<Blas>(executor_);
  if (matmul->depth != 0) blas_->prepare(*matmul, spare_stream_);
}

void CudaTasks::enqueue(const char* operation, const Task& task, cudaStream_t stream, HostCopies host_copies) {
  if (const auto* kernel = std::get_if<Launch>(&task)) return launch(operation, *kernel, stream);
  if (const auto* bytes = std::get_if<Copy>(&task)) return copy(operation, *bytes, stream, host_copies);
  if (const auto* external = std::get_if<ExternalCall>(&task)) return external->enqueue(stream);
  const auto turn = first_uses_.turn_for(stream, task.index());
  if (const auto* write = std::get_if<Write>(&task)) {
    const auto word = reinterpret_cast<CUdeviceptr>(write->word);
    return check(write->bytes == 8
                     ? driver().cuStreamWriteValue64(stream, word, write->value, 0)
                     : driver().cuStreamWriteValue32(stream, word, static_cast<cuuint32_t>(write->value), 0),
                 operation);
  }
  if (const auto* fill = std::get_if<Fill>(&task)) {
    return check(
        driver().cuMemsetD32Async(reinterpret_cast<CUdeviceptr>(fill->words), fill->value, fill->count, stream),
        operation);
  }
  const auto& matmul = std::get<Matmul>(task);
  if (matmul.depth != 0) return blas_->enqueue(matmul, stream);
  const std::size_t row_bytes = matmul.columns * size_of(matmul.type);
  for (std::size_t i = 0; i < matmul.batch; ++i) {
    std::byte* output = static_cast<std::byte*>(matmul.output) + (i * matmul.output_pitch * row_bytes);
    check(cudaMemsetAsync(output, 0, matmul.rows * row_bytes, stream), operation);
  }
}

void CudaTasks::launch(const char* operation, const Launch& launch, cudaStream_t stream) const {
  CUlaunchAttribute dependent{};
  dependent.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  dependent.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{
      static_cast<unsigned>(launch.blocks), 1, 1, static_cast<unsigned>(launch.threads), 1, 1, 0, stream, &dependent,
      dependent_launch_ ? 1U : 0U};
  CUfunction kernel = kernels_[launch.kernel->on_gpu];
  for (Piece piece{launch.first_piece, launch.pieces}; piece.index < launch.end_piece; ++piece.index) {
    const auto turn = first_uses_.turn_for(stream, kind_of_launch);
    std::array<void*, 2> parameters{const_cast<void*>(launch.args), &piece};
    check(driver().cuLaunchKernelEx(&config, kernel, parameters.data(), nullptr), operation);
  }
}

void CudaTasks::copy(const char* operation, const Copy& copy, cudaStream_t stream, HostCopies host_copies) const {
  const bool to_host = is_host_memory(copy.destination);
  const bool from_host = is_host_memory(copy.source);
  // CUDA would make the host wait for a copy from host memory to host memory, and takes no pitch above 2 GiB.
  if ((to_host && from_host) || (to_host != from_host && host_copies == HostCopies::by_kernel) ||
      (copy.slabs > 1 && std::max(copy.destination_pitch, copy.source_pitch) > INT_MAX)) {
    const kernel::CopySlabs::Args args{static_cast<std::byte*>(copy.destination),
                                       static_cast<const std::byte*>(copy.source),
                                       copy.destination_pitch,
                                       copy.source_pitch,
                                       {copy.slabs, copy.bytes}};
    return launch(operation,
                  {kernel::CommonKernels::id<kernel::CopySlabs>(), &args, sizeof(args), Ordering::stream,
                   multiprocessors_for_copies, kernel::block_threads},
                  stream);
  }
  const auto turn = first_uses_.turn_for(stream, kind_of(copy, to_host, from_host));
  check(copy.slabs == 1 ? cudaMemcpyAsync(copy.destination, copy.source, copy.bytes, cudaMemcpyDefault, stream)
                        : cudaMemcpy2DAsync(copy.destination, copy.destination_pitch, copy.source, copy.source_pitch,
                                            copy.bytes, copy.slabs, cudaMemcpyDefault, stream),
        operation);
}

}  // namespace peerheap::exec
