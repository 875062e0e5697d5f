// Dispatch and combine, for mixture-of-experts layers whose experts are shared out among the ranks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "peerheap/array_ref.hpp"
#include "peerheap/communicator.hpp"
#include "peerheap/stream.hpp"

namespace peerheap {

class Experts;

namespace detail {
class ExpertPlan;
ExpertPlan& plan_of(const Experts& experts);
}  // namespace detail

enum class ExpertLayout : std::uint8_t {
  packed,  ///< [capacity, hidden]: each expert's rows follow those of the one before
  padded,  ///< [local experts, capacity, hidden]
};

/// The same on all ranks.
struct ExpertOptions {
  int num_experts = 0;  ///< rank r owns the r-th share, and the first ranks take what is left over
  int top_k = 0;
  std::size_t hidden = 0;
  std::size_t max_tokens = 0;  ///< of one rank in one call
  DataType type = DataType::bfloat16;
  ExpertLayout layout = ExpertLayout::packed;

  /// The rows that a rank can receive, or in the padded layout one expert. More fail the communicator. With 0 there is
  /// room for any routing, except that a padded expert has room for each token once.
  std::size_t capacity = 0;

  /// Rows of zeros fill each expert's rows up to a multiple of this.
  std::size_t alignment = 1;

  /// Dispatch delivers float8_e4m3fn, with a scale for each 128 values. `hidden` must be a multiple of 128.
  bool fp8 = false;

  int max_blocks = 0;
};

/// What dispatch writes. All arrays are row-major, and apart from each other and from the inputs.
struct Routed {
  ArrayRef tokens;   ///< `rows()` rows, by expert, then by source rank, then by token. Unused rows are left as they are
  ArrayRef offsets;  ///< an int32 for each local expert: the row at which its rows end, with their zeros
  ArrayRef counts;   ///< an int32 for each local expert: how many rows it has, without the zeros
  ArrayRef route;    ///< `route_size()` int32, which tell combine where each row came from
  ArrayRef scales{};  ///< with `fp8`, float32 [rows(), hidden / 128]: a value is its float8 times its scale
};

struct DispatchArrays {
  ConstArrayRef input;       ///< [tokens, hidden], where ranks may differ in their tokens
  ConstArrayRef expert_ids;  ///< int32 or int64 [tokens, top_k]; -1 is no expert, and one named twice gets two rows
  Routed routed;

  /// As in combine. Each row is then multiplied by its weight, which makes this the transpose of combine.
  std::optional<ConstArrayRef> weights{};
};

struct CombineArrays {
  ConstArrayRef route;
  ConstArrayRef expert_output;           ///< laid out as the routed tokens, in the plan's `type`
  std::optional<ConstArrayRef> weights;  ///< [tokens, top_k], in float32 or the plan's `type`; without, all are 1
  ArrayRef output;                       ///< [tokens, hidden], for the tokens of the dispatch

  /// [tokens, top_k, hidden]: also gets each row as it came, which the weights' gradients need.
  std::optional<ArrayRef> parts{};
};

/// A plan for sending tokens to their experts and summing the results. The arrays may be in any memory that the rank's
/// processor can reach.
///
/// Each call is one launch, which reads the routing itself. It enqueues on `stream` and returns, and can be captured in
/// a CUDA graph. It throws InvalidArgument before anything is written, or the communicator's failure if there has been
/// one. An expert id that is out of range fails the communicator. One thread at a time may use a plan.
///
/// Destroying it is local, never blocks, and is safe while its calls are queued. It must outlive the graphs that use
/// it.
class Experts {
 public:
  /// Collective; blocks the host. Fails on all ranks or none, and leaves the communicator usable.
  Experts(Communicator& comm, const ExpertOptions& options);

  Experts(Experts&& other) noexcept;
  Experts& operator=(Experts&& other) noexcept;
  Experts(const Experts&) = delete;
  Experts& operator=(const Experts&) = delete;
  ~Experts();

  /// Collective. A token goes to a rank once, however many of that rank's experts it names.
  void dispatch(const DispatchArrays& arrays, StreamRef stream = {});

  /// Collective, and all ranks pass the route of the same dispatch. Each of a token's rows is multiplied by its weight
  /// in fp32. The products are added in top-k order, and the sum is rounded once.
  void combine(const CombineArrays& arrays, StreamRef stream = {});

  /// The same in two halves, with other work between them. The first sends and waits for nobody. The second takes the
  /// same arrays, and must be the plan's next call, in the same capture if any. It matches another rank's whole call.
  /// A dispatch's inputs may be overwritten after its first half, but a combine's only after its second.
  void begin(const DispatchArrays& arrays, StreamRef stream = {});
  void end(const DispatchArrays& arrays, StreamRef stream = {});
  void begin(const CombineArrays& arrays, StreamRef stream = {});
  void end(const CombineArrays& arrays, StreamRef stream = {});

  [[nodiscard]] int first_expert() const;
  [[nodiscard]] int local_experts() const;

  /// That of the options, or what 0 has chosen.
  [[nodiscard]] std::size_t capacity() const;

  /// Of `Routed::tokens`: the capacity, times the local experts if they are padded.
  [[nodiscard]] std::size_t rows() const;
  [[nodiscard]] std::size_t route_size() const;

  /// The memory that the plan holds on this rank.
  [[nodiscard]] std::size_t workspace_bytes() const;

 private:
  friend detail::ExpertPlan& detail::plan_of(const Experts& experts);

  std::unique_ptr<detail::ExpertPlan> plan_;
};

}  // namespace peerheap
