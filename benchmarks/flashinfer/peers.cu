#include "peers.hpp"

#include <algorithm>
#include <array>

#include "base/sizes.hpp"
#include "base/text.hpp"
#include "peerheap/device/detail/wait.hpp"
#include "support/cuda_check.hpp"

// What the build's copies of the peers' headers use.
namespace peerheap {
namespace {

int multiprocessors_for_peers = 0;

__device__ unsigned long long deadline_ns;
__device__ int has_given_up;

__device__ bool is_out_of_time() {
  const bool late = device::detail::nanoseconds() > deadline_ns;
  if (late) has_given_up = 1;
  return late;
}

__global__ void start_clock(unsigned long long allowed_ns) { deadline_ns = device::detail::nanoseconds() + allowed_ns; }

}  // namespace
}  // namespace peerheap

#define PEERHEAP_BOUNDED_WHILE(condition) \
  for (unsigned polls = 1; (condition) && (polls % 256 != 0 || !peerheap::is_out_of_time()); ++polls)

#include <bounded/allreduce_fusion_ws2_specialized.cuh>
#include <bounded/trtllm_allreduce_fusion.cuh>
#include <bounded/vllm_custom_all_reduce.cuh>

namespace peerheap {
namespace {

using support::check_cuda;
namespace fusion = flashinfer::trtllm_allreduce_fusion;
namespace two_ranks = flashinfer::allreduce_fusion_ws2;

constexpr std::size_t table_bytes = 4 * kib;
constexpr std::size_t flag_bytes = 64 * kib;

template <fusion::AllReduceFusionPattern pattern, int ranks>
void launch_fusion(const fusion::AllReduceFusionParams<nv_bfloat16>& params) {
  check_cuda(fusion::allreduce_fusion_kernel_launcher<pattern, nv_bfloat16, ranks, /*Fp32Acc=*/true>(
      params, /*launch_with_pdl=*/true));
}

}  // namespace

Peers::Peers(Communicator& comm, support::Processor& processor, std::size_t most_bytes, int multiprocessors)
    : comm_(comm),
      processor_(processor),
      inbox_bytes_(most_bytes * static_cast<unsigned>(comm.size())),
      flags_(comm.allocate<std::byte>(flag_bytes)),
      staging_(comm.allocate<std::byte>(sizeof(vllm::Signal) + (2 * most_bytes))),
      inboxes_(comm.allocate<std::byte>(3 * inbox_bytes_)),
      table_(processor.allocate(table_bytes)),
      counters_(processor.allocate(table_bytes)) {
  multiprocessors_for_peers = multiprocessors;
}

std::vector<Variant> Peers::variants(const Rows& rows) const {
  std::vector<Variant> all;
  const auto add = [&]<int ranks>() {
    if (comm_.size() != ranks) return;
    add_flashinfer<ranks>(all, rows);
    if (rows.residual == nullptr) add_vllm<ranks>(all, rows);
  };
  add.operator()<2>();
  add.operator()<4>();
  add.operator()<8>();
  if (comm_.size() == 2 && rows.residual != nullptr && rows.width == two_ranks::kHidden) add_two_ranks(all, rows);
  const unsigned long long allowed_ns = 1'000'000'000 + (1000 * rows.elements());  // for all runs of one variant
  for (Variant& variant : all) {
    variant.reset = [this, allowed_ns, own = variant.reset] {
      own();
      start_clock<<<1, 1, 0, processor_.stream().cuda()>>>(allowed_ns);
      comm_.synchronize(processor_.stream());
    };
  }
  return all;
}

bool Peers::gave_up() const {
  void* word = nullptr;
  check_cuda(cudaGetSymbolAddress(&word, has_given_up));
  const bool late = processor_.read(static_cast<int*>(word), 1).front() != 0;
  processor_.enqueue_fill(word, 0, sizeof(int));
  return late;
}

template <int ranks>
void Peers::add_flashinfer(std::vector<Variant>& variants, const Rows& rows) const {
  const auto reset = [this] {
    std::vector<void*> table;
    for (const Buffer<std::byte>* buffer : {&staging_, &flags_, &inboxes_}) {
      for (int rank = 0; rank < ranks; ++rank) table.push_back(buffer->peer(rank));
    }
    table.push_back(counters_);
    processor_.write(table_, table);
    processor_.write(counters_, std::vector{0, 0, 0, static_cast<int>(inbox_bytes_), 0});
    processor_.write(inboxes_.data(), std::vector<std::uint16_t>(inboxes_.size() / 2, 0x8000));  // -0 is "empty"
    processor_.enqueue_fill(flags_.data(), 0, flag_bytes);
  };
  const auto add = [&](const char* name, bool one_shot, bool triggers_early) {
    const fusion::AllReduceFusionParams<nv_bfloat16> params{.nranks = ranks,
                                                            .rank = comm_.rank(),
                                                            .size = static_cast<int>(rows.elements()),
                                                            .hidden_dim = rows.width,
                                                            .workspace = reinterpret_cast<void**>(table_),
                                                            .allreduce_in = rows.input.data(),
                                                            .allreduce_out = rows.output,
                                                            .residual_in = rows.residual,
                                                            .residual_out = rows.new_residual,
                                                            .norm_out = rows.output,
                                                            .rms_gamma = rows.weight,
                                                            .rms_eps = Rows::eps,
                                                            .use_oneshot = one_shot,
                                                            .stream = processor_.stream().cuda(),
                                                            .trigger_completion_at_end = !triggers_early};
    using enum fusion::AllReduceFusionPattern;
    const auto launch =
        rows.residual == nullptr ? &launch_fusion<kAllReduce, ranks> : &launch_fusion<kARResidualRMSNorm, ranks>;
    variants.push_back({"FlashInfer", name, [=] { launch(params); }, reset});
  };
  add("one-shot", true, false);
  add("one-shot, early trigger", true, true);
  if (rows.count > ranks) add("two-shot", false, false);
}

template <int ranks>
void Peers::add_vllm(std::vector<Variant>& variants, const Rows& rows) const {
  const auto reset = [this, &input = rows.input] {
    std::vector<void*> table(sizeof(vllm::RankData) / sizeof(void*));
    for (int rank = 0; rank < ranks; ++rank) table[rank] = input.peer(rank);
    processor_.write(table_, table);
    processor_.enqueue_fill(staging_.data(), 0, sizeof(vllm::Signal));
  };
  vllm::RankSignals signals{};
  for (int rank = 0; rank < ranks; ++rank) signals.signals[rank] = reinterpret_cast<vllm::Signal*>(staging_.peer(rank));
  constexpr int threads = 512;
  const int vectors = static_cast<int>(rows.elements()) / vllm::packed_t<nv_bfloat16>::P::size;
  const int blocks = std::min({vllm::kMaxBlocks, multiprocessors_for_peers, (vectors + threads - 1) / threads});
  const auto add = [&](const char* name, auto kernel) {
    const auto call = [=, this, output = static_cast<nv_bfloat16*>(rows.output)] {
      kernel<<<blocks, threads, 0, processor_.stream().cuda()>>>(reinterpret_cast<vllm::RankData*>(table_), signals,
                                                                 signals.signals[comm_.rank()], output, comm_.rank(),
                                                                 vectors);
    };
    variants.push_back({"vLLM", name, call, reset});
  };
  add("one stage", &vllm::cross_device_reduce_1stage<nv_bfloat16, ranks>);
  add("two stages", &vllm::cross_device_reduce_2stage<nv_bfloat16, ranks>);
}

/// FlashInfer itself takes this kernel only on sm_103, from 513 rows on.
void Peers::add_two_ranks(std::vector<Variant>& variants, const Rows& rows) const {
  auto* epochs = reinterpret_cast<std::uint32_t*>(counters_);
  const int grid = multiprocessors_for_peers;
  cudaStream_t stream = processor_.stream().cuda();
  const auto reset = [=, this] {
    check_cuda(two_ranks::init(inboxes_.data(), rows.count, epochs, two_ranks::epoch_words(grid), stream));
  };
  const auto call = [=, this] {
    check_cuda(two_ranks::launch(rows.input.data(), rows.residual, rows.weight, rows.new_residual, rows.output,
                                 inboxes_.data(), inboxes_.peer(1 - comm_.rank()), epochs, rows.count, rows.count, grid,
                                 Rows::eps, /*weight_bias=*/0, /*launch_with_pdl=*/true, stream));
  };
  variants.push_back({"FlashInfer", "two ranks", call, reset});
}

}  // namespace peerheap
