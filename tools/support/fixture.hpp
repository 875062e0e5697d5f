#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "peerheap/peerheap.hpp"
#include "support/processor.hpp"
#include "support/reference.hpp"

namespace peerheap::support {

/// The library has broken a promise.
struct Broken : std::logic_error {
  using std::logic_error::logic_error;
};

/// What an array must hold if the communicator has failed.
enum class AfterFailure : std::uint8_t { the_same, right_or_nan, nan_where_not_zero, anything };

/// Lays out the arrays of one round on one communicator, with guards between them, and knows what each must come to
/// hold.
class Fixture {
 public:
  static constexpr std::size_t array_limit = std::size_t{1} << 20;
  static constexpr std::size_t arrays_of_call = 4;
  static constexpr std::size_t arrays = 3 * arrays_of_call;
  static constexpr std::size_t room = arrays * (array_limit + 4096);

  /// Collective. `ordinary` has `room` bytes.
  Fixture(Communicator& comm, Processor& processor, std::byte* ordinary);

  /// An array that begins as `before` and must end as `after`. It is misaligned by `shift` elements. Symmetric ones lie
  /// in the same place on all ranks, whatever their sizes.
  ArrayRef lay(DataType type, bool symmetric, std::size_t shift, const Bytes& before, Bytes after,
               AfterFailure if_failed, double tolerance = 0);

  /// A rank's copy of a place in a symmetric array.
  template <class T>
  [[nodiscard]] T* on_peer(T* own, int rank) const {
    return reinterpret_cast<T*>(symmetric_.peer(rank) + (reinterpret_cast<std::byte*>(own) - symmetric_.data()));
  }

  /// The arrays that are laid from now on belong to this call. Until it has been `queued`, they may hold anything.
  void begin(std::string call) { calls_.push_back({std::move(call)}); }
  void queued(std::size_t call) { calls_.at(call).queued = true; }

  /// Throws Broken for a wrong value. Either way, it clears the table.
  void check(bool failed);

 private:
  struct Expectation {
    const std::byte* data;
    DataType type;
    Bytes values;
    AfterFailure if_failed;
    double tolerance;
  };

  struct Call {
    std::string name;
    std::vector<Expectation> expectations{};
    bool queued = false;
  };

  [[nodiscard]] bool holds(const Expectation& expectation, bool failed) const;

  Processor& processor_;
  Buffer<std::byte> symmetric_;
  std::byte* ordinary_;
  std::vector<Call> calls_;
};

}  // namespace peerheap::support
