// Halo exchange: each rank holds a padded part of a larger array, and gets its padding from its neighbours' edges.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <type_traits>
#include <vector>

#include "peerheap/algorithm.hpp"
#include "peerheap/array_ref.hpp"
#include "peerheap/communicator.hpp"
#include "peerheap/limits.hpp"
#include "peerheap/stream.hpp"

namespace peerheap {

class Halo;

namespace detail {
class HaloPlan;
HaloPlan& plan_of(const Halo& halo);
}  // namespace detail

/// What becomes of a halo that lies beyond the edge of the grid.
enum class Boundary : std::uint8_t {
  keep,      ///< it is left as it is, also where it meets a `zero` boundary in a corner
  zero,      ///< every byte is set to 0
  periodic,  ///< it comes from the opposite edge, which may be this rank's own
};

const char* to_string(Boundary boundary) noexcept;

/// How one axis of the fields is divided. Ranks fill the grid in row-major order. Must be the same on all ranks.
struct HaloAxis {
  int ranks = 1;
  std::size_t width = 0;  ///< of the padding at each end, in elements
  Boundary boundary = Boundary::keep;
};

/// This rank's part of a field, with its padding. Ranks may differ in strides, and in the lengths of split axes.
struct FieldLayout {
  DataType type = DataType::byte;
  std::vector<std::size_t> shape;
  std::vector<std::size_t> strides{};  ///< in elements; row-major if empty. No two elements may overlap
  std::size_t element_bytes = 0;       ///< for elements that are several values of `type`, such as structs
};

/// Must be the same on all ranks.
struct HaloOptions {
  /// Also fills the cells that lie in the padding of several axes, which a 9-point stencil or a 3x3 kernel reads.
  bool corners = false;

  /// `push` or `one_shot`, to force the choice.
  Algorithm algorithm = Algorithm::automatic;

  /// Replaces the communicator's cap on blocks; 0 keeps it.
  int max_blocks = 0;
};

/// The arrays of one call, in the order of the plan's layouts: one array, `{u, v}`, or a vector of ArrayRef.
/// Each starts at its field's first element, and reaches at least to the last.
class HaloFields {
 public:
  template <class Array>
    requires std::is_convertible_v<Array, ArrayRef> && (!std::is_convertible_v<Array, std::span<const ArrayRef>>)
  HaloFields(Array&& array) noexcept {  // NOLINT(bugprone-forwarding-reference-overload)
    add(array);
  }

  template <class T>
  HaloFields(T* data, std::size_t count) noexcept {
    add({data, count});
  }

  HaloFields(std::initializer_list<ArrayRef> arrays) noexcept {
    for (const ArrayRef& array : arrays) add(array);
  }

  HaloFields(const std::vector<ArrayRef>& arrays) noexcept {
    for (const ArrayRef& array : arrays) add(array);
  }

 private:
  friend class Halo;

  void add(const ArrayRef& array) noexcept {
    if (count_ < arrays_.size()) arrays_[count_++] = array;
  }
  [[nodiscard]] std::span<const ArrayRef> arrays() const noexcept { return {arrays_.data(), count_}; }

  std::array<ArrayRef, halo_field_limit + 1> arrays_;  // one too many, for a call to refuse
  std::size_t count_ = 0;
};

/// A plan for exchanging the halos of fields with given layouts, in any memory that the rank's processor can reach.
///
/// Each call is one launch. It enqueues on `stream` and returns, and can be captured in a CUDA graph. It throws
/// InvalidArgument before anything is written, or the communicator's failure if there has been one. Calls of different
/// plans and other collectives mix freely, in the same order on all ranks. One thread at a time may use a plan.
///
/// Destroying it is local, never blocks, and is safe while its calls are queued. It must outlive the graphs that use
/// it.
class Halo {
 public:
  /// Collective; blocks the host. Fails on all ranks or none, and leaves the communicator usable.
  Halo(Communicator& comm, const std::vector<FieldLayout>& fields, const std::vector<HaloAxis>& axes,
       const HaloOptions& options = {});

  Halo(Halo&& other) noexcept;
  Halo& operator=(Halo&& other) noexcept;
  Halo(const Halo&) = delete;
  Halo& operator=(const Halo&) = delete;
  ~Halo();

  /// Fills the halos. Collective.
  void exchange(const HaloFields& fields, StreamRef stream = {});

  /// The first half of `exchange`: sends the edges, and waits for nobody. Later work in the stream may overwrite them.
  void begin(const HaloFields& fields, StreamRef stream = {});

  /// The second half, which must be the plan's next call, and in the same capture if any: fills the halos. Collective,
  /// and matches another rank's `exchange` too.
  void end(const HaloFields& fields, StreamRef stream = {});

  /// The transpose of `exchange`, for gradients and assembly: adds each halo cell to the cell that it is a copy of, and
  /// then sets to zero all that `exchange` would write. Sums go in a fixed order, and round once. Collective.
  void reverse(const HaloFields& fields, StreamRef stream = {});

 private:
  friend detail::HaloPlan& detail::plan_of(const Halo& halo);
  std::unique_ptr<detail::HaloPlan> plan_;
};

}  // namespace peerheap
