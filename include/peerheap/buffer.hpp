#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "peerheap/device/views.hpp"
#include "peerheap/limits.hpp"

namespace peerheap {
namespace detail {

/// Where one allocation lies on every rank. Dropping the last pointer to it is this rank's release.
struct Allocation {
  std::byte* first = nullptr;  // the copy of this machine's first rank
  std::size_t stride = 0;
  std::byte* own = nullptr;
  const void* table = nullptr;
  int local_rank = 0;  // this rank's number among those of its machine
  int ranks = 0;
  bool spans_machines = false;
  std::array<std::int16_t, rank_limit> ranks_on_machine{};  // by local rank, and then -1
};

/// These throw InvalidArgument.
int local_rank_of(const Allocation* allocation, int rank);
void check_one_machine(const char* operation, bool spans_machines);
void check_slice(std::size_t offset, std::size_t count, std::size_t size);

}  // namespace detail

/// Owns this rank's copy of a symmetric allocation, made by `Communicator::allocate`.
///
/// Destroying it is local, never blocks, and is safe while queued work still uses it. It may outlive its communicator.
/// It must outlive the CUDA graphs that use it.
template <class T>
class Buffer {
 public:
  Buffer() noexcept = default;
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  Buffer(Buffer&& other) noexcept { *this = std::move(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    allocation_ = std::exchange(other.allocation_, nullptr);
    view_ = std::exchange(other.view_, {});
    return *this;
  }
  ~Buffer() = default;

  /// On `nccl` memory this is the address that NCCL's collectives know, and `peer` and `device_view` give a second one
  /// for the same bytes. Within one kernel, use only one of them.
  [[nodiscard]] T* data() const noexcept { return allocation_ ? reinterpret_cast<T*>(allocation_->own) : nullptr; }
  [[nodiscard]] std::size_t size() const noexcept { return view_.size(); }

  /// A part of the buffer, which is as symmetric as the whole. Throws InvalidArgument if it does not fit.
  [[nodiscard]] std::span<T> slice(std::size_t offset, std::size_t count) const {
    detail::check_slice(offset, count, size());
    return {data() + offset, count};
  }

  /// The address at which this rank reaches `rank`'s copy. Throws InvalidArgument if there is no such rank, or it is on
  /// another machine.
  [[nodiscard]] T* peer(int rank) const { return view_.peer(detail::local_rank_of(allocation_.get(), rank)); }

  /// `peer(r)` for every rank, as an array in the buffer's own kind of memory, for kernels to read.
  /// Like `device_view`, it throws InvalidArgument if the ranks span machines.
  [[nodiscard]] T* const* peer_table() const {
    if (!allocation_) return nullptr;
    detail::check_one_machine("Buffer::peer_table", allocation_->spans_machines);
    return static_cast<T* const*>(allocation_->table);
  }

  /// The handle to pass to a kernel, by value.
  [[nodiscard]] device::BufferView<T> device_view() const {
    detail::check_one_machine("Buffer::device_view", allocation_ && allocation_->spans_machines);
    return view_;
  }

 private:
  friend class Communicator;
  Buffer(std::shared_ptr<const detail::Allocation> allocation, std::size_t count) noexcept
      : allocation_(std::move(allocation)),
        view_(allocation_->first, allocation_->stride, allocation_->local_rank, count) {}

  std::shared_ptr<const detail::Allocation> allocation_;
  device::BufferView<T> view_;
};

}  // namespace peerheap
