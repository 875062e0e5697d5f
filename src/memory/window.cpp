#include <algorithm>
#include <vector>

#include "base/sizes.hpp"
#include "base/text.hpp"
#include "memory/nccl.hpp"

namespace peerheap::memory {

std::optional<Window::Spot> Window::locate(const void* data, int rank, int ranks) const {
  if (const std::size_t offset = bytes_between(own, data); offset < bytes) return Spot{rank, offset};
  const std::size_t distance = bytes_between(first.get(), data);
  // Other windows may lie in the gaps between two ranks' parts.
  if (distance >= stride * static_cast<std::size_t>(ranks) || distance % stride >= bytes) return std::nullopt;
  return Spot{static_cast<int>(distance / stride), distance % stride};
}

std::unique_ptr<Backend> make_backend(const Kind& kind) {
  if (kind.memory == Memory::nccl) return std::make_unique<NcclBackend>(kind.gpu, nullptr);
  if (!kind.gpu) return make_host_backend();
  return kind.memory == Memory::cuda ? make_cuda_backend(*kind.gpu) : make_pinned_backend(*kind.gpu);
}

ExportedHandle Backend::export_new(std::size_t bytes) { return {std::make_shared<const os::Fd>(create(bytes)), bytes}; }

std::vector<bootstrap::Part> Backend::exchange(bootstrap::HostGroup& host_group, const char* operation,
                                               const std::function<ExportedHandle()>& exported, ExportedHandle& mine) {
  auto parts = host_group.agree(operation, [&] {
    mine = exported();
    return bootstrap::Part{bootstrap::pack(mine.bytes), mine.fd};
  });
  for (int peer = 0; const auto& part : parts) {
    if (const auto theirs = bootstrap::Reader(part.bytes).get<std::size_t>(); theirs != mine.bytes) {
      throw Mismatch(text(operation, ": rank ", host_group.name(), "'s block of memory has ", mine.bytes,
                          " bytes, and rank ", host_group.name(peer), "'s has ", theirs),
                     host_group.name(peer), operation);
    }
    ++peer;
  }
  return parts;
}

Window Backend::share(bootstrap::HostGroup& host_group, const char* operation,
                      const std::function<ExportedHandle()>& exported) {
  ExportedHandle mine{};
  const auto parts = exchange(host_group, operation, exported, mine);
  std::vector<int> fds(parts.size());
  std::ranges::transform(parts, fds.begin(), [](const auto& part) { return part.fd ? part.fd->get() : -1; });
  Window window{nullptr, mine.bytes, mine.bytes};
  host_group.together(operation, [&] {
    if (std::ranges::count(fds, -1) != 0) os::throw_system_error("cannot receive a peer's memory", EMFILE);
    window.first = map(fds, window.bytes);
  });
  window.own = mine.data ? mine.data.get() : window.of(host_group.rank());
  return window;
}

Window make_window(bootstrap::HostGroup& host_group, const char* operation, Backend& backend, std::size_t least_bytes) {
  return backend.share(host_group, operation,
                       [&] { return backend.export_new(round_up(least_bytes, backend.granularity())); });
}

}  // namespace peerheap::memory
