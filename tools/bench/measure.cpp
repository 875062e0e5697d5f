#include "bench/measure.hpp"

#include <algorithm>
#include <limits>

#include "base/text.hpp"
#include "bench/race.hpp"
#include "drop_in.hpp"
#include "ops/all_reduce/plan.hpp"
#include "peerheap/peerheap.hpp"
#include "runtime/context.hpp"
#include "support/stopwatch.hpp"

namespace peerheap::tool {
namespace {

using support::Nccl;
using support::Sample;
using support::Workload;

class Bench {
 public:
  Bench(const BenchOptions& options, Communicator& comm, Communicator& hosts, support::Processor& processor)
      : options_(options),
        comm_(comm),
        hosts_(hosts),
        processor_(processor),
        stopwatch_(comm, hosts, processor, !options.eager, options.brief ? 1000 : support::Stopwatch::usual_run_us),
        type_(
            options.type.value_or(comm.gpu() || options.operation == "halo" ? DataType::bfloat16 : DataType::float32)),
        collective_(collective_named(options.operation)),
        most_bytes_(has_own_cases()
                        ? 0
                        : std::ranges::max(options.sizes) * (collective_ ? static_cast<unsigned>(comm.size()) : 1)),
        symmetric_input_(symmetric_room()),
        symmetric_output_(symmetric_room()),
        ordinary_input_(processor.allocate(most_bytes_)),
        ordinary_output_(processor.allocate(most_bytes_)) {}

  Report run() {
    const runtime::Topology& topology = detail::context_of(comm_).topology();
    report_ = {.operation = options_.operation,
               .hardware = processor_.name(),
               .memory = to_string(comm_.memory()),
               .type = to_string(type_),
               .ranks = comm_.size(),
               .machines = comm_.machines(),
               .threads = options_.threads,
               .ranks_on_gpu = topology.gpu ? static_cast<int>(stopwatch_.most(topology.neighbours.on_gpu)) : 0,
               .under_mps = topology.gpu && topology.gpu->under_mps,
               .in_graph = topology.gpu && !options_.eager,
               .dependent_launch = topology.gpu && topology.gpu->capability >= 90 && !options_.no_dependent_launch};
    for (const std::size_t bytes : options_.sizes) {
      if (bytes % size_of(type_) != 0)
        throw InvalidArgument(text(bytes, " bytes are not a whole number of ", to_string(type_)));
    }
    const bool can_race = topology.gpu || (options_.drop_in && options_.operation != "halo");
    const bool experts = options_.operation == "experts";
    if (options_.operation != "put" && !experts && can_race && !options_.no_nccl) open_nccl(topology.block_budget);
    const Track track{options_, type_, comm_, processor_, stopwatch_, nccl_.get()};
    if (experts) {
      report_.rows = race_experts(track);
    } else if (has_own_cases()) {
      report_.rows = options_.operation == "halo" ? race_halos(track) : race_messages(track);
    } else if (collective_) {
      report_.rows = race_collective(track, *collective_, arenas());
    } else {
      for (const std::size_t bytes : options_.sizes)
        options_.operation == "put" ? measure_put(bytes) : measure_all_reduce(track, bytes);
    }
    return report_;
  }

 private:
  [[nodiscard]] bool has_own_cases() const {
    return options_.operation == "halo" || options_.operation == "send-recv" || options_.operation == "experts";
  }

  /// None unless it is needed, since ranks without working links refuse it.
  [[nodiscard]] Buffer<std::byte> symmetric_room() const {
    const bool needed = options_.operation == "put" || std::ranges::count(options_.buffers, Buffers::symmetric) != 0;
    return needed && !has_own_cases() ? comm_.allocate<std::byte>(most_bytes_) : Buffer<std::byte>();
  }

  void open_nccl(int block_budget) {
    const bool shared = report_.ranks_on_gpu > 1;
    if (options_.threads || (shared && !report_.under_mps)) {
      report_.nccl = "not run: it is raced with ranks that are processes, under MPS if they share a GPU";
      return;
    }
    const int fair_share = shared ? block_budget : 0;
    nccl_ = Nccl::open(hosts_, processor_,
                       {report_.ranks_on_gpu, options_.nccl_blocks != 0 ? options_.nccl_blocks : fair_share,
                        most_bytes_, options_.drop_in ? drop_in_path() : ""},
                       report_.nccl);
    if (nccl_ && !has_own_cases()) report_.nccl += nccl_->memory_note();
  }

  [[nodiscard]] Arenas arenas() const {
    return {{ordinary_input_, ordinary_output_}, {symmetric_input_.data(), symmetric_output_.data()}};
  }

  [[nodiscard]] Workload workload(Buffers buffers, std::function<Sample(std::uint64_t)> sample) const {
    const auto [input, output] = arenas().of(buffers);
    return {type_, input, output, std::move(sample), {}};
  }

  void measure_all_reduce(const Track& track, std::size_t bytes) {
    const std::size_t count = bytes / size_of(type_);
    const auto sample = [&](std::uint64_t seed) { return Sample::make(type_, ReduceOp::sum, count, comm_, seed); };
    std::optional<double> nccl;
    std::optional<double> nccl_ordinary;
    if (nccl_) {
      for (const Workload& theirs : nccl_->ways_to(Operation::all_reduce, workload(Buffers::ordinary, sample), count)) {
        nccl = std::min(nccl.value_or(std::numeric_limits<double>::max()), stopwatch_.measure(theirs));
        if (!nccl_ordinary) nccl_ordinary = nccl;
      }
    }
    for (const Buffers buffers : options_.buffers) {
      Workload ours = workload(buffers, sample);
      const ArrayRef input(ours.input, count, type_);
      const ArrayRef output(ours.output, count, type_);
      for (const Algorithm algorithm : options_.algorithms) {
        for (const int max_blocks : options_.max_blocks) {
          const AllReduceOptions chosen{.order = order_of(algorithm), .algorithm = algorithm, .max_blocks = max_blocks};
          ours.tolerance = track.tolerance(algorithm);
          const AllReducePlan plan = plan_all_reduce(comm_, input, output, chosen);
          ours.call = [&, stream = processor_.stream()] { all_reduce(comm_, input, output, stream, chosen); };
          report_.rows.push_back({bytes, to_string(buffers), to_string(plan.algorithm), plan.blocks, plan.bytes_sent,
                                  stopwatch_.measure(ours), nccl, std::nullopt, nccl_ordinary});
        }
      }
    }
  }

  /// Each rank puts to the next with a signal, and waits for the one before it.
  void measure_put(std::size_t bytes) {
    const std::size_t count = bytes / size_of(type_);
    const int next = (comm_.rank() + 1) % comm_.size();
    const int previous = (comm_.rank() + comm_.size() - 1) % comm_.size();
    const auto sample = [&](std::uint64_t seed) {
      const auto data_of = [&](int rank) {
        return Sample::alone(type_, count, (seed * rank_limit) + static_cast<unsigned>(rank)).input;
      };
      return Sample{data_of(comm_.rank()), data_of(previous)};
    };
    for (const Buffers buffers : options_.buffers) {
      Workload ours = workload(buffers, sample);
      ours.output = symmetric_output_.data();
      ours.call = [&, stream = processor_.stream()] {
        put_signal(comm_, {ours.output, count, type_}, {ours.input, count, type_}, next, 0, stream);
        wait_signal(comm_, previous, 0, stream);
      };
      const int blocks = detail::context_of(comm_).copy_blocks(bytes);
      report_.rows.push_back({bytes, to_string(buffers), "put_signal", blocks, bytes, stopwatch_.measure(ours)});
    }
  }

  const BenchOptions& options_;
  Communicator& comm_;
  Communicator& hosts_;
  support::Processor& processor_;
  support::Stopwatch stopwatch_;
  DataType type_;
  std::optional<Operation> collective_;
  std::size_t most_bytes_;
  Buffer<std::byte> symmetric_input_;
  Buffer<std::byte> symmetric_output_;
  std::byte* ordinary_input_;
  std::byte* ordinary_output_;
  std::unique_ptr<Nccl> nccl_;
  Report report_;
};

}  // namespace

Report measure(const BenchOptions& options, Communicator& comm, Communicator& hosts, support::Processor& processor) {
  return Bench(options, comm, hosts, processor).run();
}

}  // namespace peerheap::tool
