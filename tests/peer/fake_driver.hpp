// A machine with several GPUs, in host memory. It keeps to what CUDA documents, and throws where a GPU would fault.
//
// Work runs as it is queued. Each access is checked against the earlier ones by vector clocks, so two that no stream
// order or event separates are a fault, whichever would have won on a real machine.
#pragma once

#include <sys/types.h>

#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <stdexcept>

#include "peer/stand_in.hpp"

namespace peerheap::test {

struct GpuFault : std::logic_error {
  using std::logic_error::logic_error;
};

using Pair = std::pair<int, int>;  // from and to

/// GPUs have their physical numbers here.
class FakeHardware {
 public:
  using Kind = peer::Mapping::Kind;

  struct Pool {
    int gpu;
    std::set<int> granted;
  };

  /// All are linked alike at first.
  FakeHardware(int gpus, peer::Reach links);

  void link(int a, int b, peer::Reach both_ways) { reach[{a, b}] = reach[{b, a}] = both_ways; }

  std::byte* malloc(int gpu, std::size_t bytes) { return add(reserve(bytes), bytes, Kind::allocation, gpu); }
  std::byte* from_pool(Pool& pool, std::size_t bytes);
  Pool& default_pool(int gpu) { return pools_.at(static_cast<std::size_t>(gpu)); }
  Pool& new_pool(int gpu) { return pools_.emplace_back(Pool{gpu, {gpu}}); }
  std::byte* reserve(std::size_t bytes) { return memory_.emplace_back(bytes + 1).data(); }

  /// As cuMemMap, and a grant to the owner. It replaces what was mapped there.
  std::byte* map(std::byte* at, int gpu, std::size_t bytes) { return add(at, bytes, Kind::virtual_memory, gpu); }
  void free(const std::byte* data) { regions_.erase(data); }

  /// A user's kernel. It throws like one of the library's.
  void touch(peer::Stream stream, const void* data, std::size_t bytes, bool writes);

  std::map<Pair, peer::Reach> reach;
  std::set<Pair> loses_writes;
  std::set<Pair> loses_reads;
  std::size_t most_peers = 8;
  bool capturing = false;

  std::set<Pair> enabled;       // for allocations
  std::set<int> started;        // the GPUs that have a context
  std::map<int, int> launches;  // on each GPU
  int grants = 0;
  int host_waits = 0;  // for streams that are not the library's
  std::size_t pinned_bytes = 0;

 private:
  friend class FakeDriver;
  using Clock = std::map<std::pair<int, CUstream_st*>, int>;

  struct Region {
    std::size_t bytes;
    Kind kind;
    int gpu;
    Pool* pool = nullptr;
    std::set<int> granted{};
  };

  struct Touch {
    const std::byte* begin;
    const std::byte* end;
    Clock::key_type stream;
    int time;
    bool writes;
  };

  std::byte* add(std::byte* at, std::size_t bytes, Kind kind, int gpu);
  std::pair<const std::byte* const, Region>* find(const void* address);
  Clock& clock_of(peer::Stream stream);
  void order(peer::Stream stream, const void* data, std::size_t bytes, bool writes);

  std::recursive_mutex mutex_;
  std::deque<std::vector<std::byte>> memory_;
  std::deque<Pool> pools_;
  std::map<const std::byte*, Region> regions_;
  std::map<ino_t, int> shared_files_;
  std::map<Clock::key_type, Clock> clocks_;
  Clock host_clock_;
  std::vector<Touch> touches_;
  std::set<CUstream_st*> own_streams_;
};

/// One process's view of the hardware. `visible` is its CUDA_VISIBLE_DEVICES.
class FakeDriver final : public peer::Driver {
 public:
  FakeDriver(FakeHardware& hardware, std::vector<int> visible) : hardware_(hardware), visible_(std::move(visible)) {}

  int gpu_count() override { return static_cast<int>(visible_.size()); }
  std::string uuid(int gpu) override { return "GPU-" + std::to_string(physical(gpu)); }
  peer::Reach reach(int gpu, int other) override { return hardware_.reach.at({physical(gpu), physical(other)}); }
  peer::Mapping mapping_at(const void* address) override;
  peer::Grant grant_allocations(int gpu, int other) override;
  void revoke_allocations(int gpu, int other) override { hardware_.enabled.erase({physical(gpu), physical(other)}); }
  std::vector<void*> pools_of(int gpu) override { return {&hardware_.default_pool(physical(gpu))}; }
  bool is_granted(int gpu, const peer::Mapping& mapping) override;
  void grant(int gpu, const peer::Mapping& mapping) override;
  std::shared_ptr<std::byte> allocate(int device, int for_gpu, std::size_t bytes) override;
  std::unique_ptr<memory::Backend> shared_memory(int gpu) override;
  std::shared_ptr<CUstream_st> make_stream(int gpu) override;
  bool is_capturing(peer::Stream /*stream*/) override { return hardware_.capturing; }
  peer::Mark mark(peer::Stream stream) override;
  void wait(peer::Stream stream, const peer::Mark& mark) override;
  void synchronize(peer::Stream stream) override;
  void copy_by_kernel(peer::Stream stream, std::span<const exec::Copy> copies) override;
  void sum_by_kernel(peer::Stream stream, const peer::Sum& sum) override;
  void copy_with_host(peer::Stream stream, const exec::Copy& copy) override;

 private:
  class SharedMemory;

  [[nodiscard]] int physical(int gpu) const { return visible_.at(static_cast<std::size_t>(gpu)); }
  [[nodiscard]] peer::Stream physical(peer::Stream stream) const { return {physical(stream.gpu), stream.handle}; }
  std::set<int>& grants_of(const peer::Mapping& mapping);
  void touch_rows(peer::Stream stream, const void* data, std::size_t pitch, std::size_t bytes, std::size_t rows,
                  bool writes);
  void run(peer::Stream stream, const exec::Launch& launch);

  FakeHardware& hardware_;
  std::vector<int> visible_;
};

}  // namespace peerheap::test
