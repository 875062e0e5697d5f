#pragma once

#include <cstdint>
#include <initializer_list>
#include <random>
#include <vector>

namespace peerheap::support {

/// The same draws from the same seed, with any standard library.
class Rng {
 public:
  explicit Rng(std::uint64_t seed) : engine_(seed) {}

  std::uint64_t seed() { return engine_(); }
  bool one_in(int chances) { return below(chances) == 0; }

  template <class Integer>
  Integer below(Integer end) {
    return static_cast<Integer>(engine_() % static_cast<std::uint64_t>(end));
  }

  template <class T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }

  template <class T>
  T among(const std::vector<T>& choices) {
    return choices[below(choices.size())];
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace peerheap::support
