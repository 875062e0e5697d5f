// Races the all-reduce, alone and with residual and RMSNorm, against the kernels of serving engines. Prints JSON.
//
//   cmake --preset develop -DPEERHEAP_FLASHINFER=/path/to/site-packages/flashinfer
//   scripts/with-mps build/bin/peerheap launch -n 4 -- build/bin/bench-flashinfer
#include <cmath>
#include <cstdio>

#include "base/sizes.hpp"
#include "peers.hpp"
#include "report.hpp"
#include "runtime/context.hpp"
#include "support/stopwatch.hpp"

namespace {

using namespace peerheap;
using support::Sample;
using support::Workload;

constexpr DataType type = DataType::bfloat16;
constexpr std::size_t most_bytes = 12 * mib;

/// With a residual of zeros and a weight of ones.
Sample normalized(Sample sample, std::size_t width) {
  std::vector<double> values = support::to_doubles(type, sample.expected);
  for (std::size_t first = 0; first < values.size(); first += width) {
    const std::span row = std::span(values).subspan(first, width);
    double squares = 0;
    for (const double value : row) squares += value * value;
    for (double& value : row) value /= std::sqrt((squares / static_cast<double>(width)) + Rows::eps);
  }
  return {std::move(sample.input), support::from_doubles(type, values)};
}

class Race {
 public:
  void run() {
    processor_->enqueue_fill(residual_, 0, most_bytes);
    processor_->write(weight_, support::from_doubles(type, std::vector(8192, 1.0)));
    for (const auto& [count, width] : {std::pair(1, 512), {1, 8192}, {8, 8192}, {64, 8192}})
      add({count, width, input_, output_.data()});
    for (const int count : {1, 8, 32}) add({count, 8192, input_, output_.data(), residual_, weight_, new_residual_});
    if (comm_.size() == 2) {
      for (const int count : {8, 1024}) add({count, 6144, input_, output_.data(), residual_, weight_, new_residual_});
    }
    if (comm_.rank() == 0) print_report({processor_->name(), comm_.size(), topology().neighbours.on_gpu > 1}, results_);
  }

 private:
  [[nodiscard]] const runtime::Topology& topology() const { return detail::context_of(comm_).topology(); }

  void add(const Rows& rows) {
    const bool fused = rows.residual != nullptr;
    const auto sample = [&](std::uint64_t seed) {
      const Sample sum = Sample::make(type, ReduceOp::sum, rows.elements(), comm_, seed);
      return fused ? normalized(sum, static_cast<unsigned>(rows.width)) : sum;
    };
    Workload workload{type, input_.data(), rows.output, sample, [&] { call_ours(rows); }, fused ? 0.1 : 0};
    const double ours = stopwatch_.measure(workload);

    if (!fused) workload.tolerance = support::reordering_tolerance(type, comm_.size());
    std::vector<Json> theirs;
    std::optional<double> best;
    for (const Variant& variant : peers_.variants(rows)) {
      workload.call = variant.call;
      const std::optional<double> time = time_unless_stuck(variant, workload);
      if (time) best = std::min(*time, best.value_or(*time));
      theirs.push_back(Json::object({{"peer", variant.peer}, {"variant", variant.name}, {"microseconds", time}}));
    }
    results_.push_back(Json::object({{"operation", fused ? "all_reduce_rms_norm" : "all_reduce"},
                                     {"rows", rows.count},
                                     {"bytes", rows.elements() * size_of(type)},
                                     {"microseconds", ours},
                                     {"best_peer_microseconds", best},
                                     {"peers", Json::array(theirs)}}));
  }

  void call_ours(const Rows& rows) {
    const auto array = [&](void* data) { return ArrayRef(data, rows.elements(), type); };
    const int blocks = topology().block_budget;
    if (rows.residual == nullptr)
      return all_reduce(comm_, array(input_.data()), array(rows.output), processor_->stream(), {.max_blocks = blocks});
    const ConstArrayRef weight(rows.weight, static_cast<unsigned>(rows.width), type);
    all_reduce_rms_norm(
        comm_, {array(input_.data()), array(rows.residual), weight, array(rows.output), array(rows.new_residual)},
        processor_->stream(), {.eps = Rows::eps, .max_blocks = blocks});
  }

  /// A wrong result is an error, unless a wait gave up.
  std::optional<double> time_unless_stuck(const Variant& variant, const Workload& workload) {
    variant.reset();
    const auto stuck = [&] { return stopwatch_.most(peers_.gave_up() ? 1 : 0) != 0; };
    try {
      const double time = stopwatch_.measure(workload);
      return stuck() ? std::nullopt : std::optional(time);
    } catch (const std::runtime_error&) {
      if (!stuck()) throw;
      return std::nullopt;
    }
  }

  static constexpr std::chrono::seconds timeout{20};

  Communicator hosts_ = Communicator::from_env({.timeout = timeout, .memory = Memory::host});
  Communicator comm_ = Communicator::from_env({.timeout = timeout, .memory = Memory::cuda});
  std::unique_ptr<support::Processor> processor_ = support::Processor::make(comm_.gpu());
  support::Stopwatch stopwatch_{comm_, hosts_, *processor_, /*in_graph=*/true};
  Buffer<std::byte> input_ = comm_.allocate<std::byte>(most_bytes);
  Buffer<std::byte> output_ = comm_.allocate<std::byte>(most_bytes);
  std::byte* residual_ = processor_->allocate(most_bytes);
  std::byte* new_residual_ = processor_->allocate(most_bytes);
  std::byte* weight_ = processor_->allocate(16 * kib);
  Peers peers_{comm_, *processor_, comm_.size() == 2 ? most_bytes : mib, topology().block_budget};
  std::vector<Json> results_;
};

}  // namespace

int main() try { Race().run(); } catch (const std::exception& error) {
  (void)std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
