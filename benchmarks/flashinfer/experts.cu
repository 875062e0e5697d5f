// Races dispatch and combine against FlashInfer's one-sided MoE all-to-all, for DeepSeek-V3's shapes. Prints JSON.
//
//   scripts/with-mps build/bin/peerheap launch -n 4 -- build/bin/bench-flashinfer-experts
//
// FlashInfer's dispatch leaves the tokens in the order of their source, and its combine takes one row for each token
// and rank. So it is timed twice: alone, and with two plain kernels that put the rows by expert and sum them again.
#include <cstdio>
#include <set>

#include "base/sizes.hpp"
#include "report.hpp"
#include "runtime/context.hpp"
#include "support/cuda_check.hpp"
#include "support/expert_reference.hpp"
#include "support/stopwatch.hpp"

// What the build's copy of the peer's source uses.
namespace peerheap {
__device__ volatile int has_given_up;
}
#define PEERHEAP_WITH_TOP_K(...) \
  {                              \
    constexpr int TOP_K = 8;     \
    __VA_ARGS__;                 \
  }

#include <bounded/moeAlltoAllKernels.cu>

namespace peerheap {
namespace {

namespace theirs = tensorrt_llm::kernels::moe_comm;

constexpr auto type = peerheap::DataType::bfloat16;
constexpr int experts = 256;
constexpr int top_k = 8;
constexpr int hidden = 7168;
constexpr int vectors = hidden / 8;
constexpr int threads = 448;
constexpr std::size_t row_bytes = hidden * sizeof(nv_bfloat16);

/// A rank's arrays between FlashInfer's two calls. A block of each kernel takes one slot for a token.
struct Between {
  const uint4* received;
  const int* ids;
  const float* weights;
  const int* tokens_from;  // [parity][source]
  const unsigned* round;
  int ranks;
  int first_expert;
  int tokens;
  int* counts;  // by local expert
  int* places;  // [slot][k]
  uint4* rows;  // [local expert][slot]
  uint4* sums;

  __device__ bool is_filled() const {
    cudaGridDependencySynchronize();
    cudaTriggerProgrammaticLaunchCompletion();
    return blockIdx.x % tokens < tokens_from[(theirs::round_parity(*round) * ranks) + (blockIdx.x / tokens)];
  }
};

/// The rows' order is that of the atomics, which is the cheapest.
__global__ void put_by_expert(Between it) {
  __shared__ int places[top_k];
  if (!it.is_filled()) return;
  const uint4* token = it.received + (blockIdx.x * vectors) + threadIdx.x;
  const uint4 values[]{token[0], token[threads]};
  if (threadIdx.x < top_k) {
    const int choice = (blockIdx.x * top_k) + threadIdx.x;
    const unsigned expert = it.ids[choice] - it.first_expert;
    it.places[choice] = places[threadIdx.x] =
        expert < experts / it.ranks ? static_cast<int>(expert * gridDim.x) + atomicAdd(&it.counts[expert], 1) : -1;
  }
  __syncthreads();
  for (const int place : places) {
    for (int i = 0; i < 2 && place >= 0; ++i)
      it.rows[(std::size_t{vectors} * place) + (i * threads) + threadIdx.x] = values[i];
  }
}

__global__ void sum_by_token(Between it) {
  const bool is_filled = it.is_filled();
  if (blockIdx.x == 0 && threadIdx.x < experts / it.ranks) it.counts[threadIdx.x] = 0;
  if (!is_filled) return;
  for (int at = threadIdx.x; at < vectors; at += threads) {
    uint4 values[top_k];
    for (int k = 0; k < top_k; ++k) {
      const int place = it.places[(blockIdx.x * top_k) + k];
      values[k] = place >= 0 ? it.rows[(std::size_t{vectors} * place) + at] : uint4{};
    }
    uint4 result;
    for (int i = 0; i < 4; ++i) {
      float2 sum{};
      for (int k = 0; k < top_k; ++k) {
        const float2 pair = __bfloat1622float2(reinterpret_cast<const nv_bfloat162*>(&values[k])[i]);
        const float weight = it.weights[(blockIdx.x * top_k) + k];
        sum = {sum.x + (weight * pair.x), sum.y + (weight * pair.y)};
      }
      reinterpret_cast<nv_bfloat162*>(&result)[i] = __float22bfloat162_rn(sum);
    }
    it.sums[(blockIdx.x * vectors) + at] = result;
  }
}

class Race {
 public:
  void run() {
    // Under MPS, one client's illegal access can break the others.
    if (topology().neighbours.on_gpu > 4)
      throw Error("at most 4 ranks may share a GPU in this race, which with 8 ends in an illegal memory access");
    for (const int tokens : {1, 16, 128}) add(tokens);
    if (comm_.rank() == 0) print_report({processor_->name(), ranks_, topology().neighbours.on_gpu > 1}, results_);
  }

 private:
  [[nodiscard]] const runtime::Topology& topology() const { return detail::context_of(comm_).topology(); }

  template <class T>
  T* zeros(std::size_t count) {
    std::byte* data = processor_->allocate(count * sizeof(T));
    processor_->enqueue_fill(data, 0, count * sizeof(T));
    return reinterpret_cast<T*>(data);
  }

  /// With weights of 1/8, a token comes back as it went. FlashInfer's calls alone add a copy for each rank that got it.
  [[nodiscard]] support::Workload workload(int tokens, bool counts_ranks, support::Work call) const {
    const auto sample = [=, this](std::uint64_t seed) {
      auto made = support::Sample::alone(type, std::size_t{hidden} * tokens, seed + comm_.rank());
      std::vector<double> values = support::to_doubles(type, made.input);
      for (int token = 0; token < tokens && counts_ranks; ++token) {
        std::set<int> owners;
        for (int k = 0; k < top_k; ++k) owners.insert(routing_[(token * top_k) + k] / (experts / ranks_));
        for (int i = 0; i < hidden; ++i) values[(token * hidden) + i] *= static_cast<double>(owners.size());
      }
      return support::Sample{made.input, support::from_doubles(type, values)};
    };
    return {type, x_, y_, sample, std::move(call), 0.13};
  }

  void add(int tokens) {
    const ExpertOptions options{.num_experts = experts,
                                .top_k = top_k,
                                .hidden = hidden,
                                .max_tokens = static_cast<std::size_t>(tokens),
                                .max_blocks = topology().block_budget};
    routing_ = support::ExpertReference::distinct_ids(options, options.max_tokens, comm_.rank());
    processor_->write(ids_, routing_);
    processor_->write(weights_, std::vector(routing_.size(), 1.0F / top_k));

    Experts plan(comm_, options);
    const auto rows = [&](void* data, std::size_t count) { return ArrayRef(data, count * hidden, options.type); };
    const auto numbers = [&](std::size_t count) { return ArrayRef(zeros<int>(count), count); };
    const Routed routed{rows(zeros<uint4>(plan.rows() * vectors), plan.rows()), numbers(plan.local_experts()),
                        numbers(plan.local_experts()), numbers(plan.route_size())};
    const double ours = stopwatch_.measure(workload(tokens, false, [&] {
      plan.dispatch({rows(x_, tokens), {ids_, routing_.size()}, routed}, stream_);
      plan.combine({routed.route, routed.tokens, ConstArrayRef(weights_, routing_.size()), rows(y_, tokens)}, stream_);
    }));
    const auto best = [&](bool by_expert) {
      const auto plain = time_theirs(tokens, by_expert, false);
      // A grid that is launched early would fill the GPU, and keep out the peers that share it.
      const bool may_launch_early = tokens * ranks_ * topology().neighbours.on_gpu <= 256;
      const auto early = may_launch_early ? time_theirs(tokens, by_expert, true) : std::nullopt;
      return plain && early ? std::min(plain, early) : std::max(plain, early);
    };
    results_.push_back(Json::object({{"tokens", tokens},
                                     {"microseconds", ours},
                                     {"peer_microseconds", best(true)},
                                     {"peer_alone_microseconds", best(false)}}));
  }

  /// Nothing if a wait gave up, as when the ranks' grids do not fit the GPU together.
  std::optional<double> time_theirs(int tokens, bool by_expert, bool dependent_launch) {
    const std::size_t slots = static_cast<std::size_t>(ranks_) * tokens;
    const std::size_t ids_at = 4 * kib;
    const std::size_t weights_at = ids_at + (slots * top_k * sizeof(int));
    const std::size_t rows_at = round_up(weights_at + (slots * top_k * sizeof(float)), 256);
    const std::size_t sums_at = by_expert ? rows_at + (slots * row_bytes) : rows_at;
    const auto shared = comm_.allocate<std::byte>(sums_at + (slots * row_bytes));
    processor_->enqueue_fill(shared.data(), 0, ids_at);
    const int none = 0;
    support::check_cuda(cudaMemcpyToSymbol(has_given_up, &none, sizeof(none)));

    theirs::MoeA2ADispatchParams there{.ep_size = ranks_,
                                       .ep_rank = comm_.rank(),
                                       .num_experts = experts,
                                       .local_num_tokens = tokens,
                                       .max_tokens_per_rank = tokens,
                                       .top_k = top_k,
                                       .token_selected_experts = ids_,
                                       .num_payloads = 3,
                                       .payloads = {{x_, 2, hidden}, {ids_, 4, top_k}, {weights_, 4, top_k}},
                                       .flag_val = zeros<unsigned>(1),
                                       .local_token_counter = zeros<int>(1),
                                       .send_counters = zeros<int>(ranks_),
                                       .topk_target_ranks = zeros<int>(routing_.size()),
                                       .topk_target_indices = zeros<int>(routing_.size())};
    theirs::MoeA2ACombineParams back{.ep_size = ranks_,
                                     .ep_rank = comm_.rank(),
                                     .local_num_tokens = tokens,
                                     .max_tokens_per_rank = tokens,
                                     .top_k = top_k,
                                     .reduce_stride_per_token = row_bytes,
                                     .output_data = y_,
                                     .elements_per_token = hidden,
                                     .dtype = tensorrt_llm::DataType::kBF16,
                                     .flag_val = there.flag_val,
                                     .topk_target_ranks = there.topk_target_ranks,
                                     .topk_target_indices = there.topk_target_indices};
    for (int rank = 0; rank < ranks_; ++rank) {
      std::byte* start = shared.peer(rank);
      there.recv_counters[rank] = reinterpret_cast<int*>(start);
      there.completion_flags[rank] = reinterpret_cast<unsigned*>(start + kib);
      back.completion_flags[rank] = reinterpret_cast<unsigned*>(start + (2 * kib));
      std::ranges::copy(std::array{start + rows_at, start + ids_at, start + weights_at}, there.recv_buffers[rank]);
      back.combine_input_buffers[rank] = reinterpret_cast<std::uint8_t*>(start + sums_at);
    }
    back.recv_counters = there.recv_counters[comm_.rank()];
    there.timeout_cycles = back.timeout_cycles = 500'000'000;
    there.enable_pdl = back.enable_pdl = dependent_launch;
    there.stream = back.stream = stream_.cuda();

    const std::size_t local = experts / ranks_;
    const Between between{reinterpret_cast<uint4*>(shared.data() + rows_at),
                          reinterpret_cast<int*>(shared.data() + ids_at),
                          reinterpret_cast<float*>(shared.data() + weights_at),
                          back.recv_counters,
                          there.flag_val,
                          ranks_,
                          comm_.rank() * experts / ranks_,
                          tokens,
                          zeros<int>(local),
                          zeros<int>(slots * top_k),
                          by_expert_,
                          reinterpret_cast<uint4*>(shared.data() + sums_at)};
    const auto call = [&] {
      theirs::moe_a2a_prepare_dispatch_launch(there);
      theirs::moe_a2a_dispatch_launch(there);
      for (auto* kernel : {&put_by_expert, &sum_by_token}) {
        if (by_expert)
          theirs::launchWithPdlWhenEnabled("ours", dependent_launch, kernel, slots, threads, 0, there.stream, between);
      }
      theirs::moe_a2a_prepare_combine_launch(back);
      theirs::moe_a2a_combine_launch(back);
    };
    const auto is_stuck = [&] {
      int stuck = 0;
      support::check_cuda(cudaMemcpyFromSymbol(&stuck, has_given_up, sizeof(stuck)));
      return stopwatch_.most(stuck) != 0;
    };
    try {
      const double time = stopwatch_.measure(workload(tokens, !by_expert, call));
      return is_stuck() ? std::nullopt : std::optional(time);
    } catch (const std::runtime_error&) {
      if (!is_stuck()) throw;
      return std::nullopt;
    }
  }

  static constexpr std::chrono::seconds timeout{20};
  static constexpr std::size_t most_tokens = 128;

  Communicator hosts_ = Communicator::from_env({.timeout = timeout, .memory = Memory::host});
  Communicator comm_ = Communicator::from_env({.timeout = timeout, .memory = Memory::cuda});
  int ranks_ = comm_.size();
  std::unique_ptr<support::Processor> processor_ = support::Processor::make(comm_.gpu());
  StreamRef stream_ = processor_->stream();
  support::Stopwatch stopwatch_{comm_, hosts_, *processor_, /*in_graph=*/true};
  uint4* x_ = zeros<uint4>(most_tokens * vectors);
  uint4* y_ = zeros<uint4>(most_tokens * vectors);
  uint4* by_expert_ = zeros<uint4>(experts * most_tokens * vectors);
  int* ids_ = zeros<int>(most_tokens * top_k);
  float* weights_ = zeros<float>(most_tokens * top_k);
  std::vector<int> routing_;
  std::vector<Json> results_;
};

}  // namespace
}  // namespace peerheap

int main() try { peerheap::Race().run(); } catch (const std::exception& error) {
  (void)std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
