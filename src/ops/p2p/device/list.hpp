// Lists that kernels can use: they allocate nothing, and zeroed memory is an empty one.
#pragma once

#include <cstdint>

#include "peerheap/device/detail/config.hpp"

namespace peerheap::kernel::p2p {

template <class T>
struct Links {
  T* next;
  T* previous;  // in the first element, the last
};

template <class T, Links<T> T::* links>
class List {
 public:
  [[nodiscard]] PEERHEAP_HOST_DEVICE T* front() const { return front_; }

  PEERHEAP_HOST_DEVICE void push(T& element) {
    T* const first = front_;
    T* const last = first != nullptr ? (first->*links).previous : &element;
    element.*links = {nullptr, last};
    (first != nullptr ? (last->*links).next : front_) = &element;
    if (first != nullptr) (first->*links).previous = &element;
  }

  PEERHEAP_HOST_DEVICE void remove(T& element) {
    const Links<T> own = element.*links;
    T* const first = front_;
    (first == &element ? front_ : (own.previous->*links).next) = own.next;
    ((own.next != nullptr ? own.next : first)->*links).previous = own.previous;
  }

  /// The earliest.
  template <class Predicate>
  [[nodiscard]] PEERHEAP_HOST_DEVICE T* find(Predicate holds) const {
    T* element = front_;
    while (element != nullptr && !holds(*element)) element = (element->*links).next;
    return element;
  }

 private:
  T* front_;
};

/// Elements with the same key stay in the order in which they came.
template <class T, Links<T> T::* links>
struct HashTable {
  static constexpr int bits = 7;

  List<T, links> buckets[1 << bits];

  PEERHEAP_HOST_DEVICE List<T, links>& operator[](std::uint32_t key) {
    return buckets[key * 0x9E3779B1U >> (32 - bits)];
  }
};

}  // namespace peerheap::kernel::p2p
