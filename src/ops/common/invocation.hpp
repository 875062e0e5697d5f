#pragma once

#include <cstddef>
#include <cstdint>

#include "base/data_types.hpp"
#include "base/names.hpp"
#include "base/text.hpp"
#include "peerheap/array_ref.hpp"
#include "runtime/call.hpp"
#include "runtime/context.hpp"

namespace peerheap::ops {

using runtime::Call;

/// An array that has passed its checks.
struct Checked {
  std::byte* data;  // where kernels are to reach it
  std::size_t bytes;
  std::uint64_t identity = 0;  // as in Call; 0 unless the array is symmetric
  std::size_t stride = 0;      // from one rank's copy to the next
};

/// One call of a data operation: its checks, which throw InvalidArgument, and its launches.
class Invocation {
 public:
  /// Throws if the communicator is closed or has failed.
  Invocation(const char* name, const Communicator& comm, StreamRef stream)
      : Invocation(name, detail::context_of(comm), stream) {}

  Invocation(const char* name, detail::Context& context, StreamRef stream)
      : name_(name), context_(context), stream_(stream) {
    context_.watchdog().check();
  }

  [[nodiscard]] detail::Context& context() const { return context_; }

  [[nodiscard]] const char* name() const { return name_; }
  [[nodiscard]] StreamRef stream() const { return stream_; }

  /// The number by which kernels know a rank. Refuses one that does not exist, or is on another machine.
  [[nodiscard]] int local_rank_of(int rank) const;

  [[nodiscard]] Checked check_array(const char* argument, const ConstArrayRef& array) const;
  void check_same_shape(const char* first_name, const ConstArrayRef& first, const char* second_name,
                        const ConstArrayRef& second) const;

  /// Two ranges of one size must be the same or apart.
  void check_no_partial_overlap(const void* first, const void* second, std::size_t bytes) const;

  void check_aligned(const char* argument, const void* data, std::size_t alignment) const;

  /// Before a transfer with ranks of other machines. In a job of over `rank_limit` ranks it may have to wait for them
  /// to make the same call, which it refuses to do in a capture.
  void connect(const runtime::NetChannel& channel, std::span<const int> peers) const;

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    throw InvalidArgument(text(name_, ": ", parts...), -1, name_);
  }

  void launch(const exec::Launch& launch) const {
    record();
    context_.executor().launch(name_, launch, stream_);
    check_if_complete();
  }

  std::shared_ptr<exec::Completion> launch(exec::Schedule&& schedule) const;  // NOLINT(modernize-use-nodiscard)

  /// A launch that has already run, as on the CPU without a stream, throws here if it failed.
  void check_if_complete() const {
    if (!context_.topology().gpu && detail::queue_of(stream_) == nullptr) context_.watchdog().check();
  }

  /// Once, however many launches it has. It notes the first array and peer that were checked, unless `peer` is given.
  void record(int peer = -1) const {
    if (peer >= 0) entry_.peer = peer;
    if (!std::exchange(recorded_, true)) context_.flight_recorder().add(entry_);
  }

 protected:
  bool arrays_are_ours_ = false;  // and so need no checks, and count as ordinary memory

 private:
  const char* name_;
  detail::Context& context_;
  StreamRef stream_;
  mutable runtime::FlightRecorder::Entry entry_{name_};
  mutable bool recorded_ = false;
};

}  // namespace peerheap::ops
