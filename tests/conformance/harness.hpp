// One suite for every memory and executor. A test is what one rank does. Ranks are threads, or processes if the suite
// was started by `peerheap launch`.
#pragma once

#include <array>
#include <chrono>
#include <cmath>
#include <functional>
#include <ostream>
#include <vector>

#include "base/algorithms.hpp"
#include "base/os/process.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"
#include "expect.hpp"
#include "peerheap/peerheap.hpp"
#include "support/processor.hpp"
#include "support/reference.hpp"

namespace peerheap::test {

using namespace std::chrono_literals;
using support::Bytes;
using support::Sample;
using support::Work;

enum class Mode : std::uint8_t {
  eager,
  graph,  ///< on a GPU: calls are captured and replayed
  lanes,  ///< on the CPU: two blocks of two threads each
};

struct Config {
  Memory memory;
  int ranks;
  Mode mode;
  bool on_gpu = memory != Memory::host;  // on the CPU, NCCL's part is played by tests/nccl/fake_nccl.cpp
  std::string machines{};                // a letter for each rank; empty if all are on one

  [[nodiscard]] bool needs_nccl() const { return memory == Memory::nccl || !machines.empty(); }
};

std::ostream& operator<<(std::ostream& out, const Config& config);

class Rank {
 public:
  Rank(const Config& config, Communicator comm, Communicator hosts, support::Processor& processor);

  Communicator comm;
  support::Processor& processor;
  const StreamRef stream;
  const int me;
  const int size;
  const int next;
  const int previous;

  /// Something that enqueues `work`: in graph mode, its graph. Collective, because building a graph can wait for the
  /// kernels of all threads on the GPU, so none may start on its own graph until all have theirs.
  Work prepare(const Work& work);

  /// Enqueues `work` and waits for it. Collective, like `prepare`.
  void run(const Work& work);

  /// The same for work that not all ranks have, which is never captured.
  void run_alone(const Work& work);

  /// A barrier of the hosts, which works whatever has become of `comm`.
  void meet();

  /// Sets all of the communicator's counters, as if it had been running for a long time. Collective.
  void skip_to(std::uint64_t count);

  /// Makes a new plan look as if it had finished so many rounds.
  void skip_to(std::uint64_t count, Halo& halo);

  template <class T>
  std::span<T> ordinary(std::size_t count) {
    return {reinterpret_cast<T*>(processor.allocate(count * sizeof(T))), count};
  }

  template <class Range>
  auto read(const Range& range) {
    return processor.read(range.data(), range.size());
  }

  template <class Range, class T>
  void fill(const Range& range, T value) {
    processor.write(range.data(), std::vector<std::remove_cvref_t<decltype(*range.data())>>(range.size(), value));
  }

 private:
  Mode mode_;
  Communicator hosts_;
};

/// Room for arrays, with bytes around each that must stay as they are.
class Arena {
 public:
  Arena(Rank& rank, std::size_t bytes, bool symmetric);

  /// Puts `values` at `offset` from an aligned address, and returns where that is.
  std::byte* place(const Bytes& values, std::size_t offset = 0);

  /// The array that was placed last. Fails the test if a byte around it has changed.
  Bytes take();

 private:
  static constexpr std::size_t margin = 256;
  Rank& rank_;
  Buffer<std::byte> buffer_;
  std::byte* start_;
  std::size_t before_ = 0;
  std::size_t bytes_ = 0;
};

/// An arena of each kind, to be chosen by whether it is symmetric.
class Arenas {
 public:
  Arenas(Rank& rank, std::size_t bytes) : both_{{{rank, bytes, false}, {rank, bytes, true}}} {}
  Arena& operator[](bool symmetric) { return both_.at(symmetric ? 1 : 0); }

 private:
  std::array<Arena, 2> both_;
};

/// What an output holds before a call.
inline Bytes untouched(std::size_t bytes) { return Bytes(bytes, std::byte{0x5A}); }

inline Bytes part_of(const Bytes& whole, std::size_t begin, std::size_t bytes) {
  const auto part = std::span(whole).subspan(begin, bytes);
  return {part.begin(), part.end()};
}

inline void append(Bytes& whole, const Bytes& part) { whole.insert(whole.end(), part.begin(), part.end()); }

testing::AssertionResult same_values(DataType type, const Bytes& expected, const Bytes& actual);

MATCHER(IsNan, "") { return std::isnan(arg); }

/// Rank 1 makes the call with `odd` set and the others without, after 99 calls that agree. Every rank must be told of
/// both calls, and nothing around the output may be written.
void expect_mismatch(Rank& rank, const std::function<void(bool odd, std::byte* ordinary, std::byte* symmetric)>& call,
                     std::initializer_list<std::string> phrases, std::size_t bytes = 4100);

/// Runs on every configuration with one machine.
class Conformance : public testing::TestWithParam<Config> {
 protected:
  void SetUp() override;

  /// Fewer rounds where each is slow.
  [[nodiscard]] static int rounds(int wanted);

  /// The same, or `in_full` if PEERHEAP_SOAK is set.
  [[nodiscard]] static int rounds(int wanted, int in_full) {
    return os::env("PEERHEAP_SOAK") ? in_full : rounds(wanted);
  }

  /// How many of the ranks are in this process.
  [[nodiscard]] static int ranks_here();

  /// A rank that overlaps has up to five streams, and threads on one GPU deadlock once theirs share its 32 work queues.
  [[nodiscard]] static bool lacks_work_queues();

  void on_ranks(const std::function<void(Rank&)>& test);

  CommunicatorOptions options{.timeout = 10s, .on_error = [](const Error&) {}, .on_warning = [](const std::string&) {}};
};

/// Runs where there are two ranks or more.
class WithPeers : public Conformance {};

/// Runs with two to eight ranks.
class FewPeers : public Conformance {};

/// Runs with two ranks.
class TwoRanks : public Conformance {};

/// Runs with three ranks.
class ThreeRanks : public Conformance {};

/// These run as Conformance and FewPeers do, and with ranks on several machines.
class Anywhere : public Conformance {};
class FewAnywhere : public Conformance {};

/// Runs with ranks on several machines.
class Machines : public Conformance {};

/// Runs on `nccl` memory.
class OnNccl : public Conformance {};

/// Runs on a GPU, with two ranks.
class OnGpu : public Conformance {};

/// The first rank on another machine than `of`'s.
inline int far_from(const Rank& rank, int of) {
  int peer = 0;
  while (rank.comm.machine_of(peer) == rank.comm.machine_of(of)) ++peer;
  return peer;
}

}  // namespace peerheap::test
