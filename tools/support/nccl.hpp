#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "peerheap/communicator.hpp"
#include "runtime/call.hpp"
#include "support/stopwatch.hpp"

namespace peerheap::support {

/// NCCL, loaded at run time, as the peer to race.
class Nccl {
 public:
  struct Settings {
    int ranks_on_gpu;
    int blocks;  // 0 leaves NCCL's own choice
    std::size_t most_bytes;
    std::string drop_in{};  // its file, to race that instead
  };

  /// Collective on `hosts`. Gives nothing on all ranks if NCCL cannot run here. `note` says why, or what runs.
  static std::unique_ptr<Nccl> open(Communicator& hosts, Processor& processor, const Settings& settings,
                                    std::string& note);

  /// Sets NCCL's variables for ranks that share a GPU, unless they are set. NCCL reads them when it first starts.
  static void prepare_to_share_gpus(int blocks);

  /// The same for ranks that are all on this machine.
  static void keep_to_loopback();

  Nccl(const Nccl&) = delete;
  Nccl& operator=(const Nccl&) = delete;
  ~Nccl();

  /// The same collective on each kind of memory that NCCL has: first ordinary, then registered windows. The root is
  /// rank 0.
  [[nodiscard]] std::vector<Workload> ways_to(Operation operation, const Workload& ours, std::size_t count) const;

  [[nodiscard]] const char* memory_note() const;

  static constexpr int nobody = -1;
  struct Side {
    int peer;
    const void* out;
    void* in;
  };

  /// Sends to a lower and an upper neighbour and receives from both, as one group.
  void exchange(const std::array<Side, 2>& sides, std::size_t bytes, StreamRef stream) const;

  /// As one group. Either array may be null.
  void send_and_receive(int peer, const void* out, void* in, std::size_t bytes, StreamRef stream) const;

  void find_largest(const float* own, float* largest, StreamRef stream) const;

 private:
  struct Library;
  struct Arrays {
    void* input;
    void* output;
  };

  Nccl(std::unique_ptr<Library> library, Communicator& hosts, Processor& processor, std::size_t bytes);

  void run(Operation operation, const Arrays& arrays, std::size_t count, int type) const;

  std::unique_ptr<Library> library_;
  void* comm_ = nullptr;
  void* window_ = nullptr;
  std::vector<Arrays> arrays_;
  int ranks_;
  StreamRef stream_;
};

}  // namespace peerheap::support
