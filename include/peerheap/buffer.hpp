#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <utility>

#include "peerheap/device/views.hpp"

namespace peerheap {
namespace detail {

/// Where one allocation lies on every rank. Dropping the last pointer to it is this rank's release.
struct Allocation {
  std::byte* first = nullptr;  // rank 0's copy
  std::size_t stride = 0;
  const void* table = nullptr;
  int rank = 0;
  int ranks = 0;
};

void check_peer(const char* operation, int peer, int ranks);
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

  [[nodiscard]] T* data() const noexcept { return view_.data(); }
  [[nodiscard]] std::size_t size() const noexcept { return view_.size(); }

  /// A part of the buffer, which is as symmetric as the whole. Throws InvalidArgument if it does not fit.
  [[nodiscard]] std::span<T> slice(std::size_t offset, std::size_t count) const {
    detail::check_slice(offset, count, size());
    return {data() + offset, count};
  }

  /// The address at which this rank reaches `rank`'s copy. Throws InvalidArgument if there is no such rank.
  [[nodiscard]] T* peer(int rank) const {
    detail::check_peer("Buffer::peer", rank, allocation_ ? allocation_->ranks : 0);
    return view_.peer(rank);
  }

  /// `peer(r)` for every rank, as an array in the buffer's own kind of memory, for kernels to read.
  [[nodiscard]] T* const* peer_table() const noexcept {
    return allocation_ ? static_cast<T* const*>(allocation_->table) : nullptr;
  }

  /// The handle to pass to a kernel, by value.
  [[nodiscard]] device::BufferView<T> device_view() const noexcept { return view_; }

 private:
  friend class Communicator;
  Buffer(std::shared_ptr<const detail::Allocation> allocation, std::size_t count) noexcept
      : allocation_(std::move(allocation)), view_(allocation_->first, allocation_->stride, allocation_->rank, count) {}

  std::shared_ptr<const detail::Allocation> allocation_;
  device::BufferView<T> view_;
};

}  // namespace peerheap
