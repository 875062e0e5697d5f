// All that peer access, the proof of links and the gathers need of CUDA. Tests put a machine with several GPUs here.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "exec/task.hpp"
#include "memory/backend.hpp"
#include "peerheap/to_one_device.hpp"

namespace peerheap::peer {

/// What CUDA advertises.
enum class Reach : std::uint8_t {
  none,
  plain,    ///< loads and stores, as over PCIe
  atomics,  ///< atomics too, as over NVLink
};

enum class Grant : std::uint8_t { refused, was_there, made };

/// A stretch of addresses that one call of the driver grants access to.
struct Mapping {
  enum class Kind : std::uint8_t {
    unknown,     ///< ordinary host memory, or freed
    everywhere,  ///< pinned or managed
    allocation,  ///< from cudaMalloc
    pooled,
    virtual_memory,
  };

  Kind kind = Kind::unknown;
  int gpu = cpu_device;  // where it lies
  const std::byte* begin = nullptr;
  std::size_t bytes = 0;
  void* pool = nullptr;
  const std::byte* reserved_end = nullptr;  // of the addresses that virtual memory is mapped into, if that is known
};

struct Stream {
  int gpu;
  CUstream_st* handle;

  bool operator==(const Stream&) const = default;
};

/// The work that a stream had been given at some moment.
using Mark = std::shared_ptr<const void>;

/// Rows of the same shape as the output's.
struct Sum {
  DataType type;
  std::byte* output;
  std::size_t pitch;
  std::size_t row_bytes;
  std::size_t rows;
  std::vector<std::pair<const std::byte*, std::size_t>> addends;  // and their pitches
};

/// Thread-safe. No call changes the current device. GPUs are numbered as this process sees them.
class Driver {
 public:
  virtual ~Driver() = default;

  /// Starts CUDA, on no GPU in particular.
  virtual int gpu_count() = 0;
  virtual std::string uuid(int gpu) = 0;
  virtual Reach reach(int gpu, int peer) = 0;
  virtual Mapping mapping_at(const void* address) = 0;
  virtual Mapping mapping_after(const Mapping& before) { return mapping_at(before.begin + before.bytes); }

  /// For all of `peer`'s allocations. It is refused if `gpu` can have no more peers.
  virtual Grant grant_allocations(int gpu, int peer) = 0;
  virtual void revoke_allocations(int gpu, int peer) = 0;

  /// The default pool and the current one.
  virtual std::vector<void*> pools_of(int gpu) = 0;

  /// For a pool, or one mapping of virtual memory.
  virtual bool is_granted(int gpu, const Mapping& mapping) = 0;
  virtual void grant(int gpu, const Mapping& mapping) = 0;

  /// An allocation, or for `cpu_device` pinned memory that all GPUs reach. Dropping it does not wait.
  virtual std::shared_ptr<std::byte> allocate(int device, int for_gpu, std::size_t bytes) = 0;

  /// GPU memory that ranks can map from each other.
  virtual std::unique_ptr<memory::Backend> shared_memory(int gpu) = 0;

  virtual std::shared_ptr<CUstream_st> make_stream(int gpu) = 0;
  virtual bool is_capturing(Stream stream) = 0;
  virtual Mark mark(Stream stream) = 0;
  virtual void wait(Stream stream, const Mark& mark) = 0;
  virtual void synchronize(Stream stream) = 0;

  /// By the stream's GPU, which must have access to all of it.
  virtual void copy_by_kernel(Stream stream, std::span<const exec::Copy> copies) = 0;
  virtual void sum_by_kernel(Stream stream, const Sum& sum) = 0;

  /// Between the stream's GPU and any host memory.
  virtual void copy_with_host(Stream stream, const exec::Copy& copy) = 0;
};

/// In a build without a toolkit it throws InvalidArgument.
std::unique_ptr<Driver> make_cuda_driver();

}  // namespace peerheap::peer
