#include <algorithm>
#include <vector>

#include "memory/backend.hpp"
#include "os/sizes.hpp"
#include "os/text.hpp"

namespace peerheap::memory {

std::unique_ptr<Backend> make_backend(const Kind& kind) {
  if (kind.memory == Memory::host) return make_host_backend();
  return kind.memory == Memory::cuda ? make_cuda_backend(kind.gpu) : make_pinned_backend(kind.gpu);
}

Window share(bootstrap::Team& team, const char* operation, Backend& backend, const std::function<Offer()>& offer) {
  Window window;
  const auto parts = team.agree(operation, [&] {
    Offer mine = offer();
    window.stride = mine.bytes;
    return bootstrap::Part{bootstrap::pack(mine.bytes), std::move(mine.fd)};
  });
  std::vector<int> fds;
  for (const auto& part : parts) {
    if (const auto theirs = bootstrap::Reader(part.bytes).get<std::size_t>(); theirs != window.stride) {
      throw Mismatch(text(operation, ": rank ", team.rank(), "'s block of memory has ", window.stride,
                          " bytes, and rank ", fds.size(), "'s has ", theirs),
                     static_cast<int>(fds.size()), operation);
    }
    fds.push_back(part.fd ? part.fd->get() : -1);
  }
  team.together(operation, [&] {
    if (std::ranges::count(fds, -1) != 0) os::throw_system_error("cannot receive a peer's memory", EMFILE);
    window.first = backend.map(fds, window.stride);
  });
  return window;
}

Window make_window(bootstrap::Team& team, const char* operation, Backend& backend, std::size_t least_bytes) {
  return share(team, operation, backend, [&] {
    const std::size_t bytes = round_up(least_bytes, backend.granularity());
    return Offer{std::make_shared<const os::Fd>(backend.create(bytes)), bytes};
  });
}

}  // namespace peerheap::memory
