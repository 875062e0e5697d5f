#include <vector>

#include "memory/backend.hpp"
#include "os/sizes.hpp"
#include "os/text.hpp"

namespace peerheap::memory {

Window make_window(bootstrap::Team& team, const char* operation, Backend& backend, std::size_t least_bytes) {
  Window window{nullptr, round_up(least_bytes, backend.granularity())};
  const auto parts = team.agree(operation, [&] {
    return bootstrap::Part{bootstrap::pack(window.stride),
                           std::make_shared<const os::Fd>(backend.create(window.stride))};
  });
  team.together(operation, [&] {
    std::vector<int> fds;
    for (const auto& part : parts) {
      if (bootstrap::Reader(part.bytes).get<std::size_t>() != window.stride) {
        throw Error(text("rank ", fds.size(), "'s memory has another page size than this rank's"));
      }
      if (!part.fd) os::throw_system_error("cannot receive a peer's memory", EMFILE);
      fds.push_back(part.fd->get());
    }
    window.first = backend.map(fds, window.stride);
  });
  return window;
}

}  // namespace peerheap::memory
