#pragma once

#include <functional>
#include <map>

#include "base/sizes.hpp"
#include "peer/driver.hpp"

namespace peerheap::test {

/// The real driver, with GPU 0 passed off as several. Streams, events, kernels and memory are all real.
class DisguisedDriver final : public peer::Driver {
 public:
  using Links = std::function<peer::Reach(int gpu, int other)>;

  DisguisedDriver(int gpus, Links links) : gpus_(gpus), links_(std::move(links)) {}

  /// For a rank that has a GPU of its own, which is its GPU 0. `links` takes the numbers of two ranks.
  static std::unique_ptr<DisguisedDriver> of_rank(int rank, int ranks, const Links& links) {
    auto driver = std::make_unique<DisguisedDriver>(
        ranks, [=](int gpu, int other) { return links((rank + gpu) % ranks, (rank + other) % ranks); });
    driver->first_ = rank;
    return driver;
  }

  void claim(int gpu, const std::byte* data, std::size_t bytes) { owners_[data] = {gpu, bytes}; }

  /// Makes the first copy of each launch vanish.
  bool loses_writes = false;

  /// As CUDA_VISIBLE_DEVICES does; and as a cgroup does, which also keeps the peers' memory from being mapped.
  bool hides_peers = false;
  bool refuses_to_map = false;

  int gpu_count() override { return hides_peers ? 1 : gpus_; }
  std::string uuid(int gpu) override { return real_->uuid(0) + '-' + std::to_string((first_ + gpu) % gpus_); }
  peer::Reach reach(int gpu, int other) override { return links_(gpu, other); }

  peer::Mapping mapping_at(const void* address) override {
    peer::Mapping mapping = real_->mapping_at(address);
    for (const auto& [data, owner] : owners_) {
      if (bytes_between(data, address) < owner.second) mapping.gpu = owner.first;
    }
    return mapping;
  }

  std::shared_ptr<std::byte> allocate(int device, int /*for_gpu*/, std::size_t bytes) override {
    auto memory = real_->allocate(std::min(device, 0), 0, bytes);
    claim(device, memory.get(), bytes);
    return memory;
  }

  void copy_by_kernel(peer::Stream stream, std::span<const exec::Copy> copies) override {
    real_->copy_by_kernel({0, stream.handle}, copies.subspan(loses_writes && !copies.empty() ? 1 : 0));
  }

  peer::Grant grant_allocations(int /*gpu*/, int /*other*/) override { return peer::Grant::was_there; }
  void revoke_allocations(int /*gpu*/, int /*other*/) override { throw std::logic_error("none was granted"); }
  std::vector<void*> pools_of(int /*gpu*/) override { return real_->pools_of(0); }
  bool is_granted(int /*gpu*/, const peer::Mapping& mapping) override { return real_->is_granted(0, mapping); }
  void grant(int /*gpu*/, const peer::Mapping& mapping) override { real_->grant(0, mapping); }
  std::unique_ptr<memory::Backend> shared_memory(int /*gpu*/) override {
    return refuses_to_map ? std::make_unique<Unmappable>() : real_->shared_memory(0);
  }
  std::shared_ptr<CUstream_st> make_stream(int /*gpu*/) override { return real_->make_stream(0); }
  bool is_capturing(peer::Stream stream) override { return real_->is_capturing({0, stream.handle}); }
  peer::Mark mark(peer::Stream stream) override { return real_->mark({0, stream.handle}); }
  void wait(peer::Stream stream, const peer::Mark& mark) override { real_->wait({0, stream.handle}, mark); }
  void synchronize(peer::Stream stream) override { real_->synchronize({0, stream.handle}); }
  void sum_by_kernel(peer::Stream stream, const peer::Sum& sum) override {
    real_->sum_by_kernel({0, stream.handle}, sum);
  }
  void copy_with_host(peer::Stream stream, const exec::Copy& copy) override {
    real_->copy_with_host({0, stream.handle}, copy);
  }

 private:
  /// CUDA itself refuses, since it is given a descriptor of something else.
  struct Unmappable final : memory::Backend {
    [[nodiscard]] std::size_t granularity() const override { return real->granularity(); }
    os::Fd create(std::size_t bytes) override { return memory::make_host_backend()->create(bytes); }
    std::shared_ptr<std::byte> map(std::span<const int> fds, std::size_t bytes) override {
      return real->map(fds, bytes);
    }

    std::unique_ptr<memory::Backend> real = memory::make_cuda_backend(0);
  };

  int first_ = 0;
  std::unique_ptr<peer::Driver> real_ = peer::make_cuda_driver();
  int gpus_;
  Links links_;
  std::map<const std::byte*, std::pair<int, std::size_t>> owners_;
};

}  // namespace peerheap::test
