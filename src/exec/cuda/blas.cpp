#include "exec/cuda/blas.hpp"

#include "exec/cuda/gpu.hpp"
#include "peerheap/errors.hpp"

#if __has_include(<cublasLt.h>)

#include <cublasLt.h>
#include <dlfcn.h>

#include <array>
#include <bit>
#include <map>
#include <mutex>

#include "base/os/process.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"
#include "exec/cuda/driver.hpp"

namespace peerheap::exec {
namespace {

constexpr std::size_t blas_workspace_bytes = 32 * mib;  // what NVIDIA advises from Hopper on

// Row scales that are not aligned as cuBLASLt needs them are copied behind the workspace, so many at a time.
constexpr std::size_t most_scaled_rows = 256 * kib;

// clang-format off
#define PEERHEAP_BLAS_CALLS(X) \
  X(cublasLtCreate) X(cublasLtGetStatusString) X(cublasLtMatmul) X(cublasLtMatmulAlgoGetHeuristic) \
  X(cublasLtMatmulDescInit_internal) X(cublasLtMatmulDescSetAttribute) X(cublasLtMatmulPreferenceInit_internal) \
  X(cublasLtMatmulPreferenceSetAttribute) X(cublasLtMatrixLayoutInit_internal) X(cublasLtMatrixLayoutSetAttribute)
// clang-format on

struct BlasCalls {
#define PEERHEAP_DECLARE(name) decltype(&::name) name;  // NOLINT(bugprone-macro-parentheses)
  PEERHEAP_BLAS_CALLS(PEERHEAP_DECLARE)
#undef PEERHEAP_DECLARE
};

/// The one that a framework has loaded, if there is one. Releases 12 and 13 have the same calls.
void* open_blas() {
  for (const int flags : {RTLD_LAZY | RTLD_NOLOAD, RTLD_LAZY}) {
    for (const int release : {CUBLAS_VER_MAJOR, 13, 12}) {
      if (void* library = dlopen(text("libcublasLt.so.", release).c_str(), flags)) return library;
    }
  }
  throw Error(text("matmuls need cuBLASLt: put libcublasLt.so.", CUBLAS_VER_MAJOR, " on the library path"));
}

const BlasCalls& blas() {
  static const BlasCalls loaded = [] {
    void* library = open_blas();
    BlasCalls calls{};
#define PEERHEAP_FIND(name)                                                   \
  calls.name = reinterpret_cast<decltype(calls.name)>(dlsym(library, #name)); \
  if (calls.name == nullptr) throw Error("this cuBLASLt has no " #name);
    PEERHEAP_BLAS_CALLS(PEERHEAP_FIND)
#undef PEERHEAP_FIND
    return calls;
  }();
  return loaded;
}

void check_blas(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) throw Error(text("cuBLASLt: ", blas().cublasLtGetStatusString(status)));
}

/// One for each GPU, kept until the process ends, because destroying one waits for all of the GPU's work.
cublasLtHandle_t current_handle() {
  struct Handles {
    std::mutex mutex;
    std::map<int, cublasLtHandle_t> by_gpu;
  };
  auto& handles = os::per_process<Handles>();
  const std::scoped_lock lock(handles.mutex);
  int gpu = 0;
  check(cudaGetDevice(&gpu), "cannot get the current GPU");
  cublasLtHandle_t& handle = handles.by_gpu[gpu];
  if (handle == nullptr) check_blas(blas().cublasLtCreate(&handle));
  return handle;
}

std::uint32_t alignment_of(const void* address) {
  return 1U << std::countr_zero(reinterpret_cast<std::uintptr_t>(address) | 256);
}

/// cuBLASLt's matrices are column-major, so it is given the transposed product: its A is the weight.
struct BlasPlan {
  cublasLtMatmulDescOpaque_t description{};
  cublasLtMatrixLayoutOpaque_t weight{};
  cublasLtMatrixLayoutOpaque_t input{};
  cublasLtMatrixLayoutOpaque_t output{};
  cublasLtMatmulAlgo_t algorithm{};
  bool loaded = false;

  BlasPlan(cublasLtHandle_t handle, const Matmul& job) {
    check_blas(
        blas().cublasLtMatmulDescInit_internal(&description, sizeof(description), CUBLAS_COMPUTE_32F, CUDA_R_32F));
    const auto describe = [&](cublasLtMatmulDescAttributes_t attribute, std::int32_t value) {
      check_blas(blas().cublasLtMatmulDescSetAttribute(&description, attribute, &value, sizeof(value)));
    };
    describe(CUBLASLT_MATMUL_DESC_TRANSA, job.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    describe(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, job.multiprocessors);
    if (job.scales.per_row) {
#if CUBLAS_VERSION >= 120900
      describe(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
      describe(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
#else
      throw Error("a scale for each row needs a build with CUDA 12.9 or later");
#endif
    }
    set_scales(job);
    const DataType operands = job.operand_type();
    job.transposed ? lay_out(weight, job, operands, job.depth, job.columns, 0)
                   : lay_out(weight, job, operands, job.columns, job.depth, 0);
    lay_out(input, job, operands, job.depth, job.rows, job.input_pitch);
    lay_out(output, job, job.type, job.columns, job.rows, job.output_pitch);
    choose_algorithm(handle, job);
  }

  void set_scales(const Matmul& job) {
    if (job.scales.input == nullptr) return;
    for (const auto& [attribute, scale] : {std::pair(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, job.scales.weight),
                                           std::pair(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, job.scales.input)})
      check_blas(blas().cublasLtMatmulDescSetAttribute(&description, attribute, static_cast<const void*>(&scale),
                                                       sizeof(scale)));
  }

 private:
  static void lay_out(cublasLtMatrixLayoutOpaque_t& layout, const Matmul& job, DataType element, std::size_t width,
                      std::size_t rows, std::size_t pitch) {
    const cudaDataType type = [&] {
      switch (element) {
        case DataType::float8_e4m3fn: return CUDA_R_8F_E4M3;
        case DataType::float16: return CUDA_R_16F;
        case DataType::bfloat16: return CUDA_R_16BF;
        case DataType::float32: return CUDA_R_32F;
        default: throw InvalidArgument(text("there is no matmul of ", to_string(element)));
      }
    }();
    check_blas(blas().cublasLtMatrixLayoutInit_internal(&layout, sizeof(layout), type, width, rows,
                                                        static_cast<std::int64_t>(width)));
    if (job.batch == 1) return;
    const auto set = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
      check_blas(blas().cublasLtMatrixLayoutSetAttribute(&layout, attribute, &value, sizeof(value)));
    };
    set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<std::int32_t>(job.batch));
    set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, static_cast<std::int64_t>(pitch * width));
  }

  void choose_algorithm(cublasLtHandle_t handle, const Matmul& job) {
    cublasLtMatmulPreferenceOpaque_t preference{};
    check_blas(blas().cublasLtMatmulPreferenceInit_internal(&preference, sizeof(preference)));
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check_blas(blas().cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof(value)));
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{blas_workspace_bytes});
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(job.weight));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(job.input));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(job.output));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(job.output));
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    check_blas(blas().cublasLtMatmulAlgoGetHeuristic(handle, &description, &weight, &input, &output, &output,
                                                     &preference, 1, &best, &found));
    if (found == 0) {
      throw Error(text("cuBLASLt has no kernel for ", job.batch, " of [", job.rows, ", ", job.depth, "] x [", job.depth,
                       ", ", job.columns, "] in ", to_string(job.operand_type())));
    }
    algorithm = best.algo;
  }
};

}  // namespace

struct Blas::State {
  cublasLtHandle_t handle;
  std::shared_ptr<std::byte> workspace;
  std::map<std::array<std::size_t, 14>, BlasPlan> plans{};

  BlasPlan& plan(const Matmul& job) {
    constexpr std::size_t most_plans = 4096;  // for programs whose row counts never repeat
    if (plans.size() == most_plans) plans.clear();
    const std::array<std::size_t, 14> key{static_cast<std::size_t>(job.type),
                                          static_cast<std::size_t>(job.operand_type()),
                                          job.scales.per_row ? 1U : 0U,
                                          job.rows,
                                          job.depth,
                                          job.columns,
                                          job.transposed ? 1U : 0U,
                                          job.batch,
                                          job.input_pitch,
                                          job.output_pitch,
                                          static_cast<std::size_t>(job.multiprocessors),
                                          alignment_of(job.weight),
                                          alignment_of(job.input),
                                          alignment_of(job.output)};
    return plans.try_emplace(key, handle, job).first->second;
  }

  /// Calls `run(part, scales)` for each call of cuBLASLt's, whose row scales are first to be copied from `scales`
  /// unless that is null. It takes no batch with scales.
  template <class Run>
  void for_each_part(const Matmul& job, Run run) {
    if (job.scales.input == nullptr) return run(job, nullptr);
    for (std::size_t slab = 0; slab < job.batch; ++slab) {
      for (std::size_t done = 0; done < job.rows; done += most_scaled_rows) {
        const std::size_t row = (slab * job.output_pitch) + done;
        Matmul part = job;
        part.batch = 1;
        part.rows = std::min(most_scaled_rows, job.rows - done);
        part.input = static_cast<const std::byte*>(job.input) + (((slab * job.input_pitch) + done) * job.depth);
        part.output = static_cast<std::byte*>(job.output) + (row * job.columns * size_of(job.type));
        part.scales.input += job.scales.per_row ? row : 0;
        const float* scales = job.scales.per_row && alignment_of(part.scales.input) < 16 ? part.scales.input : nullptr;
        if (scales != nullptr) part.scales.input = spare_scales();
        run(part, scales);
      }
    }
  }

  [[nodiscard]] float* spare_scales() const { return reinterpret_cast<float*>(workspace.get() + blas_workspace_bytes); }
};

bool has_blas() {
  try {
    return blas().cublasLtCreate != nullptr;
  } catch (const Error&) {
    return false;
  }
}

Blas::Blas(Executor& executor) {
  const CaptureExemption exemption;
  state_ = std::make_unique<State>(
      State{current_handle(), executor.allocate_private(blas_workspace_bytes + (most_scaled_rows * sizeof(float)))});
}

void Blas::prepare(const Matmul& matmul, SpareStream& spare_stream) {
  const CaptureExemption exemption;
  bool loaded = true;
  state_->for_each_part(matmul,
                        [&](const Matmul& part, const float* /*scales*/) { loaded &= state_->plan(part).loaded; });
  if (loaded) return;
  // cuBLASLt loads a kernel at its first launch, whatever CUDA_MODULE_LOADING says, and that waits for all running
  // kernels. A graph that is thrown away gets it over with before this call has any.
  spare_stream.run([&](cudaStream_t stream) {
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "cannot load a matmul's kernel");
    const auto discard = [](cudaStream_t captured) {
      cudaGraph_t graph = nullptr;
      if (cudaStreamEndCapture(captured, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    };
    const std::unique_ptr<CUstream_st, decltype(discard)> capture(stream);
    enqueue(matmul, stream);
  });
  state_->for_each_part(matmul, [&](const Matmul& part, const float* /*scales*/) { state_->plan(part).loaded = true; });
}

void Blas::enqueue(const Matmul& matmul, cudaStream_t stream) {
  state_->for_each_part(matmul, [&](const Matmul& part, const float* scales) {
    if (scales != nullptr)
      check(cudaMemcpyAsync(state_->spare_scales(), scales, part.rows * sizeof(float), cudaMemcpyDefault, stream),
            "cannot copy a matmul's scales");
    BlasPlan& plan = state_->plan(part);
    plan.set_scales(part);
    const float one = 1;
    const float zero = 0;
    check_blas(blas().cublasLtMatmul(state_->handle, &plan.description, &one, part.weight, &plan.weight, part.input,
                                     &plan.input, &zero, part.output, &plan.output, part.output, &plan.output,
                                     &plan.algorithm, state_->workspace.get(), blas_workspace_bytes, stream));
  });
}

#else

namespace peerheap::exec {

struct Blas::State {};

bool has_blas() { return false; }

Blas::Blas(Executor& /*executor*/) { throw Error("peerheap was built with a CUDA toolkit that has no cuBLASLt"); }
void Blas::prepare(const Matmul& /*matmul*/, SpareStream& /*spare_stream*/) {}
void Blas::enqueue(const Matmul& /*matmul*/, cudaStream_t /*stream*/) {}

#endif

Blas::~Blas() = default;

}  // namespace peerheap::exec
