#include "peer/fake_driver.hpp"

#include <sys/stat.h>

#include <algorithm>

#include "base/sizes.hpp"
#include "base/text.hpp"
#include "exec/host/copy.hpp"
#include "peer/launches.hpp"

namespace peerheap::test {
namespace {

using Kind = peer::Mapping::Kind;
using peer::Reach;

ino_t file_of(int fd) {
  struct stat file{};
  ::fstat(fd, &file);
  return file.st_ino;
}

template <class Clock>
void join_clocks(Clock& into, const Clock& other) {
  for (const auto& [stream, time] : other) into[stream] = std::max(into[stream], time);
}

}  // namespace

FakeHardware::FakeHardware(int gpus, Reach links) {
  for (int a = 0; a < gpus; ++a) {
    new_pool(a);
    for (int b = 0; b < a; ++b) link(a, b, links);
  }
}

std::byte* FakeHardware::add(std::byte* at, std::size_t bytes, Kind kind, int gpu) {
  const std::scoped_lock lock(mutex_);
  regions_.erase(regions_.lower_bound(at), regions_.lower_bound(at + bytes));
  regions_[at] = {bytes, kind, gpu, nullptr, {gpu}};
  return at;
}

std::byte* FakeHardware::from_pool(Pool& pool, std::size_t bytes) {
  std::byte* data = add(reserve(bytes), bytes, Kind::pooled, pool.gpu);
  regions_[data].pool = &pool;
  return data;
}

std::pair<const std::byte* const, FakeHardware::Region>* FakeHardware::find(const void* address) {
  auto after = regions_.upper_bound(static_cast<const std::byte*>(address));
  if (after == regions_.begin()) return nullptr;
  --after;
  return bytes_between(after->first, address) < after->second.bytes ? &*after : nullptr;
}

FakeHardware::Clock& FakeHardware::clock_of(peer::Stream stream) {
  started.insert(stream.gpu);
  Clock& clock = clocks_[{stream.gpu, stream.handle}];
  join_clocks(clock, host_clock_);
  return clock;
}

void FakeHardware::order(peer::Stream stream, const void* data, std::size_t bytes, bool writes) {
  Clock& clock = clock_of(stream);
  const auto* begin = static_cast<const std::byte*>(data);
  for (const Touch& earlier : touches_) {
    if (earlier.begin < begin + bytes && begin < earlier.end && (writes || earlier.writes) &&
        clock[earlier.stream] < earlier.time)
      throw GpuFault(text("GPU ", stream.gpu, " races with a stream of GPU ", earlier.stream.first));
  }
  const Clock::key_type self{stream.gpu, stream.handle};
  touches_.push_back({begin, begin + bytes, self, ++clock[self], writes});
}

void FakeHardware::touch(peer::Stream stream, const void* data, std::size_t bytes, bool writes) {
  const std::scoped_lock lock(mutex_);
  const auto* begin = static_cast<const std::byte*>(data);
  for (const std::byte* at = begin; at < begin + bytes;) {
    const auto* found = find(at);
    if (found == nullptr) throw GpuFault(text("GPU ", stream.gpu, " touched an address that is not mapped"));
    const Region& region = found->second;
    const bool allowed = region.kind == Kind::everywhere ||
                         (region.pool != nullptr ? region.pool->granted : region.granted).contains(stream.gpu) ||
                         (region.kind == Kind::allocation && enabled.contains({stream.gpu, region.gpu}));
    if (!allowed)
      throw GpuFault(text("GPU ", stream.gpu, " touched memory of GPU ", region.gpu, " that it was never granted"));
    at = found->first + region.bytes;
  }
  order(stream, data, bytes, writes);
}

class FakeDriver::SharedMemory final : public memory::Backend {
 public:
  SharedMemory(FakeHardware& hardware, int gpu) : hardware_(hardware), gpu_(gpu) {}

  [[nodiscard]] std::size_t granularity() const override { return host_->granularity(); }

  os::Fd create(std::size_t bytes) override {
    os::Fd fd = host_->create(bytes);
    const std::scoped_lock lock(hardware_.mutex_);
    hardware_.shared_files_[file_of(fd.get())] = gpu_;
    return fd;
  }

  std::shared_ptr<std::byte> map(std::span<const int> fds, std::size_t bytes) override {
    auto all = host_->map(fds, bytes);
    const std::scoped_lock lock(hardware_.mutex_);
    for (std::byte* at = all.get(); const int fd : fds) {
      const int owner = hardware_.shared_files_.at(file_of(fd));
      if (owner != gpu_ && hardware_.reach.at({gpu_, owner}) == Reach::none) throw Error("invalid device ordinal");
      if (hardware_.find(at) == nullptr) hardware_.map(at, owner, bytes);
      hardware_.find(std::exchange(at, at + bytes))->second.granted.insert(gpu_);
    }
    return all;
  }

 private:
  FakeHardware& hardware_;
  int gpu_;
  std::unique_ptr<memory::Backend> host_ = memory::make_host_backend();
};

std::unique_ptr<memory::Backend> FakeDriver::shared_memory(int gpu) {
  return std::make_unique<SharedMemory>(hardware_, physical(gpu));
}

peer::Mapping FakeDriver::mapping_at(const void* address) {
  const std::scoped_lock lock(hardware_.mutex_);
  const auto* found = hardware_.find(address);
  if (found == nullptr) return {};
  const auto& [begin, region] = *found;
  const auto ordinal = std::ranges::find(visible_, region.gpu);
  return {region.kind, ordinal == visible_.end() ? cpu_device : static_cast<int>(ordinal - visible_.begin()), begin,
          region.bytes, region.pool};
}

peer::Grant FakeDriver::grant_allocations(int gpu, int other) {
  const std::scoped_lock lock(hardware_.mutex_);
  if (reach(gpu, other) == Reach::none) throw GpuFault("peer access was asked for where there is none");
  if (hardware_.enabled.contains({physical(gpu), physical(other)})) return peer::Grant::was_there;
  if (std::cmp_equal(std::ranges::count(hardware_.enabled, physical(gpu), &Pair::first), hardware_.most_peers))
    return peer::Grant::refused;
  hardware_.started.insert({physical(gpu), physical(other)});
  hardware_.enabled.emplace(physical(gpu), physical(other));
  ++hardware_.grants;
  return peer::Grant::made;
}

std::set<int>& FakeDriver::grants_of(const peer::Mapping& mapping) {
  if (mapping.kind == Kind::pooled) return static_cast<FakeHardware::Pool*>(mapping.pool)->granted;
  auto* found = hardware_.find(mapping.begin);
  if (found == nullptr || found->second.kind != Kind::virtual_memory || found->first != mapping.begin ||
      found->second.bytes != mapping.bytes)
    throw GpuFault("access was set on something other than one whole mapping");
  return found->second.granted;
}

bool FakeDriver::is_granted(int gpu, const peer::Mapping& mapping) {
  const std::scoped_lock lock(hardware_.mutex_);
  return grants_of(mapping).contains(physical(gpu));
}

void FakeDriver::grant(int gpu, const peer::Mapping& mapping) {
  const std::scoped_lock lock(hardware_.mutex_);
  if (mapping.gpu != cpu_device && mapping.gpu != gpu && reach(gpu, mapping.gpu) == Reach::none)
    throw GpuFault("access was set for a GPU that has no link");
  grants_of(mapping).insert(physical(gpu));
  ++hardware_.grants;
}

std::shared_ptr<std::byte> FakeDriver::allocate(int device, int for_gpu, std::size_t bytes) {
  const std::scoped_lock lock(hardware_.mutex_);
  hardware_.started.insert(physical(for_gpu));
  if (device == cpu_device) hardware_.pinned_bytes += bytes;
  return {device == cpu_device ? hardware_.add(hardware_.reserve(bytes), bytes, Kind::everywhere, cpu_device)
                               : hardware_.malloc(physical(device), bytes),
          [](std::byte* /*kept*/) {}};
}

std::shared_ptr<CUstream_st> FakeDriver::make_stream(int /*gpu*/) {
  const std::scoped_lock lock(hardware_.mutex_);
  return {*hardware_.own_streams_.insert(reinterpret_cast<CUstream_st*>(hardware_.reserve(0))).first,
          [](CUstream_st* /*kept*/) {}};
}

peer::Mark FakeDriver::mark(peer::Stream stream) {
  const std::scoped_lock lock(hardware_.mutex_);
  return std::make_shared<FakeHardware::Clock>(hardware_.clock_of(physical(stream)));
}

void FakeDriver::wait(peer::Stream stream, const peer::Mark& mark) {
  const std::scoped_lock lock(hardware_.mutex_);
  join_clocks(hardware_.clock_of(physical(stream)), *static_cast<const FakeHardware::Clock*>(mark.get()));
}

void FakeDriver::synchronize(peer::Stream stream) {
  const std::scoped_lock lock(hardware_.mutex_);
  hardware_.host_waits += hardware_.own_streams_.contains(stream.handle) ? 0 : 1;
  join_clocks(hardware_.host_clock_, hardware_.clock_of(physical(stream)));
}

void FakeDriver::touch_rows(peer::Stream stream, const void* data, std::size_t pitch, std::size_t bytes,
                            std::size_t rows, bool writes) {
  for (std::size_t row = 0; row < rows; ++row)
    hardware_.touch(physical(stream), static_cast<const std::byte*>(data) + (row * pitch), bytes, writes);
}

void FakeDriver::run(peer::Stream stream, const exec::Launch& launch) {
  ++hardware_.launches[physical(stream.gpu)];
  peer::run_on_cpu(launch);
}

void FakeDriver::copy_by_kernel(peer::Stream stream, std::span<const exec::Copy> copies) {
  const std::scoped_lock lock(hardware_.mutex_);
  std::vector<exec::Copy> arriving;
  for (const exec::Copy& copy : copies) {
    touch_rows(stream, copy.source, copy.source_pitch, copy.bytes, copy.slabs, false);
    touch_rows(stream, copy.destination, copy.destination_pitch, copy.bytes, copy.slabs, true);
    const auto link_to = [&](const void* data) { return Pair{physical(stream.gpu), hardware_.find(data)->second.gpu}; };
    if (!hardware_.loses_writes.contains(link_to(copy.destination)) &&
        !hardware_.loses_reads.contains(link_to(copy.source)))
      arriving.push_back(copy);
  }
  peer::launch_copies(arriving, [&](const exec::Launch& launch) { run(stream, launch); });
}

void FakeDriver::sum_by_kernel(peer::Stream stream, const peer::Sum& sum) {
  const std::scoped_lock lock(hardware_.mutex_);
  for (const auto& [data, pitch] : sum.addends) touch_rows(stream, data, pitch, sum.row_bytes, sum.rows, false);
  touch_rows(stream, sum.output, sum.pitch, sum.row_bytes, sum.rows, true);
  peer::launch_sum(sum, [&](const exec::Launch& launch) { run(stream, launch); });
}

void FakeDriver::copy_with_host(peer::Stream stream, const exec::Copy& copy) {
  const std::scoped_lock lock(hardware_.mutex_);
  if (hardware_.find(copy.destination) != nullptr) {
    touch_rows(stream, copy.destination, copy.destination_pitch, copy.bytes, copy.slabs, true);
  } else {
    touch_rows(stream, copy.source, copy.source_pitch, copy.bytes, copy.slabs, false);
  }
  exec::copy_on_cpu(copy);
}

}  // namespace peerheap::test
