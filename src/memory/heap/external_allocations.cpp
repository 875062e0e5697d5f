#include "memory/heap/external_allocations.hpp"

#include <array>
#include <vector>

#include "base/os/process.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"

namespace peerheap::heap {
namespace {

constexpr const char* meeting = "rendezvous";

struct Block : memory::ExportedHandle {
  memory::Kind kind;
  std::vector<std::weak_ptr<ExternalAllocations>> hosts{};
};

/// Whoever needs both locks takes this one before that of any ExternalAllocations.
struct Blocks {
  std::mutex mutex;
  std::map<const std::byte*, Block> by_address;

  /// Needs the lock.
  Block& holding(const void* data) {
    const auto after = by_address.upper_bound(static_cast<const std::byte*>(data));
    if (after != by_address.begin()) {
      auto& [start, block] = *std::prev(after);
      if (bytes_between(start, data) < block.bytes) return block;
    }
    throw InvalidArgument("the array is neither in a symmetric buffer of this communicator nor from a peerheap pool");
  }
};

}  // namespace

std::byte* allocate_block(const memory::Kind& kind, std::size_t bytes) {
  if (bytes == 0 || bytes > byte_limit) throw InvalidArgument(text("a block cannot have ", bytes, " bytes"));
  const auto backend = memory::make_backend(kind);
  Block block{backend->export_new(round_up(bytes, backend->granularity())), kind};
  if (!block.data) block.data = backend->map(std::array{block.fd->get()}, block.bytes);
  std::byte* data = block.data.get();
  auto& blocks = os::per_process<Blocks>();
  const std::scoped_lock lock(blocks.mutex);
  blocks.by_address.emplace(data, std::move(block));
  return data;
}

void release_block(const void* block) noexcept {
  auto& blocks = os::per_process<Blocks>();
  const std::scoped_lock lock(blocks.mutex);
  const auto released = blocks.by_address.extract(static_cast<const std::byte*>(block));
  if (!released) return;
  for (const auto& known : released.mapped().hosts) {
    if (const auto host = known.lock()) host->dismiss(released.key());
  }
}

bool is_block_shared_by(const std::byte* block, std::ptrdiff_t communicators) {
  auto& blocks = os::per_process<Blocks>();
  const std::scoped_lock lock(blocks.mutex);
  const auto found = blocks.by_address.find(block);
  return found != blocks.by_address.end() &&
         std::ranges::count_if(found->second.hosts, [](const auto& host) { return !host.expired(); }) <= communicators;
}

void replace_block_memory(const std::byte* block, std::shared_ptr<const os::Fd> fd) {
  auto& blocks = os::per_process<Blocks>();
  const std::scoped_lock lock(blocks.mutex);
  blocks.holding(block).fd = std::move(fd);
}

std::map<std::uint64_t, memory::Window> ExternalAllocations::windows() const {
  const std::scoped_lock lock(mutex_);
  std::map<std::uint64_t, memory::Window> all;
  for (const auto& [block, external] : by_block_) all[external.number] = external.window;
  return all;
}

std::size_t ExternalAllocations::offset_in_block(const memory::Kind& kind, const void* data, std::size_t bytes) {
  auto& blocks = os::per_process<Blocks>();
  const std::scoped_lock lock(blocks.mutex);
  const Block& block = blocks.holding(data);
  if (block.kind != kind) throw InvalidArgument("the array is from a pool for another GPU or kind of memory");
  const std::size_t offset = bytes_between(block.data.get(), data);
  if (bytes > block.bytes - offset) throw InvalidArgument("the array runs past the end of its pool's block");
  return offset;
}

void ExternalAllocations::admit(bootstrap::HostGroup& host_group, memory::Backend& backend, const void* data,
                                std::uint64_t number) {
  auto& blocks = os::per_process<Blocks>();
  const memory::Window window = backend.share(host_group, meeting, [&]() -> memory::ExportedHandle {
    const std::scoped_lock lock(blocks.mutex);
    return blocks.holding(data);  // NOLINT(cppcoreguidelines-slicing)
  });

  const std::scoped_lock lock(blocks.mutex, mutex_);
  Block& block = blocks.holding(data);  // the caller's array keeps it there
  std::erase_if(block.hosts, [](const auto& host) { return host.expired(); });
  block.hosts.push_back(weak_from_this());
  by_block_.emplace(block.data.get(),
                    ExternalAllocation{number, window, host_group.rank(), host_group.size(),
                                       std::make_shared<const std::array<std::shared_ptr<std::byte>, 2>>(
                                           std::array{block.data, window.first})});
  any_ = true;
}

std::optional<Location> ExternalAllocations::find(const char* operation, const char* argument, const void* data,
                                                  std::size_t bytes, std::shared_ptr<const void>* keep) const {
  if (!any_.load(std::memory_order_relaxed)) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  for (const auto& [block, external] : by_block_) {
    const memory::Window& window = external.window;
    const auto spot = window.locate(data, external.rank, external.ranks);
    if (!spot) continue;
    if (bytes > window.bytes - spot->offset) {
      throw InvalidArgument(text(operation, ": ", argument, " runs past the end of its pool's block"));
    }
    if (keep != nullptr) *keep = external.both_mappings;
    return Location{
        external.number,     spot->offset, window.stride, spot->owner, window.of(spot->owner) + spot->offset,
        window.registration, spot->offset};
  }
  return std::nullopt;
}

void ExternalAllocations::dismiss(const std::byte* block) noexcept {
  const std::scoped_lock lock(mutex_);
  by_block_.erase(block);
}

}  // namespace peerheap::heap
