#include "memory/host.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <mutex>
#include <vector>

#include "base/os/process.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"
#include "exec/host/cpu_queue.hpp"

namespace peerheap::memory {
namespace {

struct Mappings {
  std::mutex mutex;
  std::map<std::vector<ino_t>, std::weak_ptr<std::byte>> by_files;
};

std::size_t available_bytes() {
  std::ifstream info("/proc/meminfo");
  std::size_t amount = 0;
  for (std::string word; info >> word;) {
    if (word == "MemAvailable:" && info >> amount) return amount * kib;
  }
  return byte_limit;
}

void map_files(std::byte* first, std::span<const int> fds, std::size_t bytes) {
  for (std::byte* at = first; const int fd : fds) {
    if (fd >= 0 && ::mmap(at, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED)
      os::throw_system_error("cannot map a peer's memory");
    at += bytes;
  }
}

std::shared_ptr<std::byte> map_side_by_side(std::span<const int> fds, std::size_t bytes) {
  const std::size_t total = bytes * fds.size();
  void* reserved = ::mmap(nullptr, total, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (reserved == MAP_FAILED) os::throw_system_error("cannot reserve addresses");
  std::shared_ptr<std::byte> mapping(static_cast<std::byte*>(reserved), [total](std::byte* at) {
    detail::CpuQueue::free_after_queued_work([=] { ::munmap(at, total); });
  });
  map_files(mapping.get(), fds, bytes);
  return mapping;
}

}  // namespace

std::size_t HostBackend::granularity() const { return static_cast<std::size_t>(::sysconf(_SC_PAGESIZE)); }

os::Fd HostBackend::create(std::size_t bytes) {
  os::Fd fd(::memfd_create("peerheap", MFD_CLOEXEC));
  if (!fd) os::throw_system_error("cannot create shared memory");
  // Taking the pages now turns a later SIGBUS into an error here. The kernel would rather kill a process than refuse
  // them, so this looks first, and again as it goes, since the other ranks are taking theirs.
  constexpr std::size_t stride = 64 * mib;
  for (std::size_t done = 0; done < bytes;) {
    if (const std::size_t available = available_bytes(); bytes - done > available) {
      throw OutOfMemory(text("out of host memory: ", bytes, " bytes are needed and ", done + available, " are free"));
    }
    const std::size_t part = std::min(stride, bytes - done);
    if (::fallocate(fd.get(), 0, static_cast<off_t>(done), static_cast<off_t>(part)) == 0) {
      done += part;
    } else if (errno != EINTR) {
      os::throw_system_error("cannot allocate shared memory");
    }
  }
  return fd;
}

std::shared_ptr<std::byte> HostBackend::map(std::span<const int> fds, std::size_t bytes) {
  std::vector<ino_t> files;
  for (const int fd : fds) {
    struct stat file{};
    if (::fstat(fd, &file) != 0) os::throw_system_error("cannot examine a peer's memory");
    files.push_back(file.st_ino);
  }
  auto& mappings = os::per_process<Mappings>();
  const std::scoped_lock lock(mappings.mutex);
  std::erase_if(mappings.by_files, [](const auto& entry) { return entry.second.expired(); });
  auto& known = mappings.by_files[files];
  auto mapping = known.lock();
  if (!mapping) known = mapping = prepare(map_side_by_side(fds, bytes), bytes * fds.size());
  return mapping;
}

void HostBackend::remap(std::byte* first, std::span<const int> fds, std::size_t bytes) { map_files(first, fds, bytes); }

std::unique_ptr<Backend> make_host_backend() { return std::make_unique<HostBackend>(); }

}  // namespace peerheap::memory
