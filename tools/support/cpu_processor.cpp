#include <chrono>
#include <cstring>
#include <deque>

#include "base/os/process.hpp"
#include "base/sizes.hpp"
#include "support/processor.hpp"

namespace peerheap::support {
namespace {

class CpuProcessor final : public Processor {
 public:
  [[nodiscard]] std::string name() const override { return os::cpu_model(); }

  [[nodiscard]] StreamRef stream() const override { return {}; }
  StreamRef new_stream() override { return streams_.emplace_back(); }

  std::byte* allocate(std::size_t bytes) override {
    return reinterpret_cast<std::byte*>(blocks_.emplace_back(divide_up(bytes + 1, sizeof(Line))).data());
  }

  void copy(void* destination, const void* source, std::size_t bytes) override {
    if (bytes != 0) std::memcpy(destination, source, bytes);
  }

  void enqueue_copy(void* destination, const void* source, std::size_t bytes) override {
    copy(destination, source, bytes);
  }

  void enqueue_fill(void* destination, int byte, std::size_t bytes) override { std::memset(destination, byte, bytes); }

  Work capture(const Work& work) override { return work; }

  double time(const Work& work) override {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }

 private:
  struct alignas(256) Line {
    std::byte bytes[256];
  };
  std::deque<std::vector<Line>> blocks_;
  std::deque<CpuStream> streams_;
};

}  // namespace

std::unique_ptr<Processor> make_cpu_processor() { return std::make_unique<CpuProcessor>(); }

std::unique_ptr<Processor> Processor::make([[maybe_unused]] std::optional<int> gpu) {
#if defined(PEERHEAP_HAS_CUDA)
  if (gpu) return make_gpu_processor(*gpu);
#endif
  return make_cpu_processor();
}

}  // namespace peerheap::support
