#include "memory/heap/relocation.hpp"

#include <array>
#include <map>
#include <set>

#include "base/text.hpp"
#include "memory/heap/external_allocations.hpp"

namespace peerheap::heap {
namespace {

using bootstrap::Part;

constexpr const char* shrinking = "shrink";

std::size_t place_in(const std::vector<int>& members, int member) {
  return static_cast<std::size_t>(std::ranges::find(members, member) - members.begin());
}

bool may_be_written(const bootstrap::HostGroup& before, const bootstrap::HostGroup& survivors) {
  const bootstrap::RankSet ended = before.peer_status().ended;
  for (int rank = 0; const int member : before.members()) {
    if (!bootstrap::contains(ended, rank++) && std::ranges::count(survivors.members(), member) == 0) return true;
  }
  return false;
}

class Relocation {
 public:
  Relocation(const std::vector<KnownWindow>& windows, bootstrap::HostGroup& host_group, memory::Backend& backend,
             exec::Executor& executor)
      : windows_(windows), host_group_(host_group), backend_(backend), executor_(executor) {}

  void run(InUse in_use) {
    host_group_.together(shrinking, [&] {
      const auto queued = executor_.mark_all_streams();
      const auto has_request = [&](const KnownWindow& window) {
        const auto first = window.first.lock();
        return first && (in_use({first.get(), window.members.size() * window.bytes}) ||
                         (window.block != nullptr && in_use({window.block, window.bytes})));
      };
      if (os::poll_for(host_group_.timeout() / 2,
                       [&] { return queued->passed() && std::ranges::none_of(windows_, has_request); }))
        return;
      throw Timeout(
          text("its buffers cannot be moved out of the dropped ranks' reach, since ",
               queued->passed() ? "a request of another communicator still uses one" : "its streams are still busy"));
    });
    // After a failure, ranks may differ in which windows they have. Each round takes the lowest that any has left.
    std::map<std::uint64_t, const KnownWindow*> rest;
    for (const KnownWindow& window : windows_) rest[window.id] = &window;
    for (;;) {
      std::set<std::uint64_t> lowest;
      for (const Part& part : host_group_.agree(
               shrinking, [&] { return Part{rest.empty() ? "" : bootstrap::pack(rest.begin()->first)}; })) {
        if (!part.bytes.empty()) lowest.insert(bootstrap::Reader(part.bytes).get<std::uint64_t>());
      }
      if (lowest.empty()) return;
      const auto entry = rest.extract(*lowest.begin());
      move(entry ? entry.mapped() : nullptr);
    }
  }

 private:
  void move(const KnownWindow* window) {
    const auto first = window != nullptr ? window->first.lock() : nullptr;
    const std::vector<Part> parts = host_group_.agree(shrinking, [&] {
      const auto fd = first ? copy_own_part(*window, first.get()) : nullptr;
      return Part{fd ? "moved" : "", fd};
    });
    host_group_.together(shrinking, [&] {
      if (!first) return;
      std::vector<int> fds(window->members.size(), -1);
      for (std::size_t rank = 0; rank < parts.size(); ++rank) {
        if (parts[rank].bytes.empty()) continue;
        if (!parts[rank].fd) os::throw_system_error("cannot receive a peer's memory", EMFILE);
        fds.at(place_in(window->members, host_group_.members()[rank])) = parts[rank].fd->get();
      }
      backend_.remap(first.get(), fds, window->bytes);
      const auto& own = parts[static_cast<std::size_t>(host_group_.rank())].fd;
      if (own && window->block != nullptr && moved_blocks_.emplace(window->block, own).second) {
        backend_.remap(window->block, std::array{own->get()}, window->bytes);
        replace_block_memory(window->block, own);
      }
    });
  }

  /// Gives nothing for a block that another communicator has mapped too, whose ranks would go on using the old memory.
  std::shared_ptr<const os::Fd> copy_own_part(const KnownWindow& window, const std::byte* first) {
    if (const auto moved = moved_blocks_.find(window.block); moved != moved_blocks_.end()) return moved->second;
    if (window.block != nullptr &&
        !is_block_shared_by(window.block, std::ranges::count(windows_, window.block, &KnownWindow::block)))
      return nullptr;
    try {
      auto fd = backend_.export_new(window.bytes).fd;
      const std::size_t own =
          place_in(window.members, host_group_.members()[static_cast<std::size_t>(host_group_.rank())]);
      executor_.write(backend_.map(std::array{fd->get()}, window.bytes).get(), first + (own * window.bytes),
                      window.bytes);
      return fd;
    } catch (const OutOfMemory& error) {
      throw OutOfMemory(text(error.what(),
                             ". Buffers are copied out of the reach of a dropped rank that is still alive; ",
                             "end its process, and call shrink again"));
    }
  }

  const std::vector<KnownWindow>& windows_;
  bootstrap::HostGroup& host_group_;
  memory::Backend& backend_;
  exec::Executor& executor_;
  std::map<std::byte*, std::shared_ptr<const os::Fd>> moved_blocks_;
};

}  // namespace

void relocate(const std::vector<KnownWindow>& windows, const bootstrap::HostGroup& before,
              bootstrap::HostGroup& survivors, memory::Backend* backend, exec::Executor& executor, InUse in_use) {
  bool needed = true;
  bool any_window = false;
  for (const Part& part : survivors.agree(shrinking, [&] {
         return Part{bootstrap::pack(backend != nullptr && may_be_written(before, survivors), !windows.empty())};
       })) {
    bootstrap::Reader in(part.bytes);
    needed = in.get<bool>() && needed;
    any_window = in.get<bool>() || any_window;
  }
  if (needed && any_window && backend != nullptr) Relocation(windows, survivors, *backend, executor).run(in_use);
}

}  // namespace peerheap::heap
