#include "memory/heap/heap.hpp"

#include <algorithm>
#include <ranges>

#include "base/os/process.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"

namespace peerheap::heap {
namespace {

using bootstrap::pack;
using bootstrap::Part;
using bootstrap::Reader;

constexpr std::size_t least_growth = 2 * mib;
constexpr std::size_t most_growth = 256 * mib;
constexpr std::size_t releases_a_message = 4096;

// Long enough for an idle GPU to say so, and short enough not to stall a busy one's host.
constexpr os::Duration a_moment{2};

struct Owned : detail::Allocation {
  std::shared_ptr<std::byte> mapping;
  std::shared_ptr<const void> lease;
};

}  // namespace

/// Puts a buffer on the list when it goes.
class Heap::Lease {
 public:
  Lease(std::shared_ptr<Dropped> dropped, std::size_t offset) : dropped_(std::move(dropped)), offset_{offset} {}
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;

  ~Lease() {
    if (fork_generation_ != os::fork_generation()) return;
    const std::scoped_lock lock(dropped_->mutex);
    dropped_->offsets.splice(dropped_->offsets.end(), offset_);
  }

 private:
  std::shared_ptr<Dropped> dropped_;
  std::list<std::size_t> offset_;
  unsigned fork_generation_ = os::fork_generation();
};

std::shared_ptr<const detail::Allocation> Heap::allocate(const char* operation, std::size_t count,
                                                         std::size_t element_bytes, const std::string& request) {
  operation_ = operation;
  agree_on_request(count, element_bytes, request);
  reclaim(a_moment);
  const std::size_t bytes = count * element_bytes;
  const std::size_t offset = find_room(footprint(bytes));
  drop_empty_segments();
  {
    const std::scoped_lock lock(mutex_);
    entries_.emplace(offset, Entry{++allocations_, bytes, {}});
  }
  // If this fails anywhere, every rank drops the buffer, and its place is reclaimed like any other.
  const auto lease = std::make_shared<const Lease>(dropped_, offset);
  std::shared_ptr<const detail::Allocation> allocation;
  host_group_.together(operation_, [&] {
    tidy_(a_moment);
    allocation = hand_out(offset, bytes, lease);
  });
  return allocation;
}

void Heap::rendezvous(const void* data, std::size_t bytes) {
  constexpr const char* meeting = "rendezvous";
  std::optional<Location> place;
  std::string mine;
  const auto parts = host_group_.agree(meeting, [&] {
    place = find(meeting, "the array", data, bytes);
    if (place && place->owner != host_group_.rank()) throw InvalidArgument("the array is a peer's copy");
    mine = text(bytes, " bytes from byte ",
                place ? place->offset : ExternalAllocations::offset_in_block(kind_, data, bytes), " of ",
                place ? text("symmetric buffer ", place->buffer) : "a new block");
    return Part{mine};
  });
  const auto other = std::ranges::find_if(parts, [&](const Part& part) { return part.bytes != mine; });
  if (other != parts.end()) {
    const int peer = host_group_.name(static_cast<int>(other - parts.begin()));
    throw Mismatch(text("rendezvous: rank ", host_group_.name(), " has ", mine, ", and rank ", peer, " has ",
                        other->bytes, "; all ranks must allocate and free the same arrays of a pool in the same order"),
                   peer, meeting);
  }
  if (!place) externals_->admit(host_group_, backend_, data, ++allocations_);
}

void Heap::agree_on_request(std::size_t count, std::size_t element_bytes, const std::string& request) {
  const auto parts = host_group_.agree(operation_, [&] {
    if (count > byte_limit / element_bytes) {
      throw InvalidArgument(text(request, " are over the limit of ", byte_limit, " bytes"));
    }
    std::string said = pack(request);
    const std::scoped_lock lock(dropped_->mutex);
    for (const std::size_t offset : dropped_->offsets | std::views::take(releases_a_message)) said += pack(offset);
    return Part{said};
  });

  Batch batch;
  std::optional<Mismatch> mismatch;
  for (int peer = 0; peer < host_group_.size(); ++peer) {
    Reader in(parts[static_cast<std::size_t>(peer)].bytes);
    if (const auto theirs = in.get<std::string>(); !mismatch && theirs != request) {
      mismatch.emplace(text("rank ", host_group_.name(), " called ", operation_, " for ", request, ", and rank ",
                            host_group_.name(peer), " for ", theirs),
                       host_group_.name(peer), operation_);
    }
    while (!in.at_end()) {
      const auto offset = in.get<std::size_t>();
      Entry& entry = entries_.at(offset);
      if (peer == host_group_.rank()) {
        const std::scoped_lock lock(dropped_->mutex);
        dropped_->offsets.pop_front();
      }
      if (++entry.releases == host_group_.size()) batch.offsets.push_back(offset);
    }
  }
  if (!batch.offsets.empty()) batches_.push_back(std::move(batch));
  if (mismatch) throw Mismatch(*mismatch);
}

void Heap::reclaim(os::Duration wait_limit) {
  if (batches_.empty()) return;
  const auto parts = host_group_.agree(operation_, [&] {
    for (Batch& batch : batches_) {
      if (!batch.uses) batch.uses = executor_.mark_all_streams();
    }
    os::poll_for(wait_limit, [&] { return batches_.back().uses->passed(); });
    const auto busy = std::ranges::find_if(batches_, [](const Batch& batch) { return !batch.uses->passed(); });
    return Part{pack(static_cast<std::size_t>(busy - batches_.begin()))};
  });

  std::size_t over = batches_.size();
  for (const Part& part : parts) over = std::min(over, Reader(part.bytes).get<std::size_t>());
  const std::scoped_lock lock(mutex_);
  for (; over > 0; --over, batches_.pop_front()) {
    for (const std::size_t offset : batches_.front().offsets) {
      free_.release(offset, footprint(entries_.at(offset).bytes));
      entries_.erase(offset);
    }
  }
}

std::size_t Heap::find_room(std::size_t bytes) {
  if (const auto offset = free_.take(bytes)) return *offset;
  try {
    grow(std::max(bytes, std::clamp(reserved(), least_growth, most_growth)));
  } catch (const OutOfMemory&) {
    // All ranks are here. Now it is worth waiting for queued work, well within the deadline of the ranks that do not.
    const os::Duration wait_limit = std::min<os::Duration>(host_group_.timeout() / 4, std::chrono::seconds(10));
    reclaim(wait_limit);
    if (const auto offset = free_.take(bytes)) return *offset;
    drop_empty_segments();
    host_group_.together(operation_, [&] { tidy_(wait_limit); });
    grow(bytes);
  }
  return free_.take(bytes).value();  // NOLINT(bugprone-unchecked-optional-access): the new segment has room
}

void Heap::grow(std::size_t bytes) {
  memory::Window window = memory::make_window(host_group_, operation_, backend_, bytes);
  const std::size_t offset = std::exchange(next_offset_, next_offset_ + window.bytes + alignment);
  free_.release(offset, window.bytes);
  widen_bounds(window.first.get(), window.stride * static_cast<std::size_t>(host_group_.size()));
  widen_bounds(window.own, window.bytes);
  const std::scoped_lock lock(mutex_);
  segments_.emplace(offset, std::move(window));
}

void Heap::widen_bounds(const std::byte* begin, std::size_t bytes) {
  const auto address = reinterpret_cast<std::uintptr_t>(begin);
  lowest_ = std::min(lowest_.load(), address);
  highest_ = std::max(highest_.load(), address + bytes - 1);
}

void Heap::drop_empty_segments() {
  const std::scoped_lock lock(mutex_);
  std::erase_if(segments_,
                [this](const auto& segment) { return free_.take_whole(segment.first, segment.second.bytes); });
}

/// The table of peers' addresses lies behind the buffer's own bytes.
std::size_t Heap::footprint(std::size_t bytes) const {
  return round_up(bytes, alignment) + round_up(static_cast<std::size_t>(host_group_.size()) * sizeof(void*), alignment);
}

std::shared_ptr<const detail::Allocation> Heap::hand_out(std::size_t offset, std::size_t bytes,
                                                         std::shared_ptr<const Lease> lease) {
  const auto& [start, window] = *std::prev(segments_.upper_bound(offset));
  std::vector<std::byte*> peers(static_cast<std::size_t>(host_group_.size()));
  for (int peer = 0; peer < host_group_.size(); ++peer)
    peers[static_cast<std::size_t>(peer)] = window.of(peer) + (offset - start);
  std::byte* table = window.of(host_group_.rank()) + (offset - start) + round_up(bytes, alignment);
  executor_.write(table, static_cast<const void*>(peers.data()), peers.size() * sizeof(void*));

  const bootstrap::RankMap& rank_map = host_group_.rank_map();
  Owned owned{{peers.front(), window.stride, window.own + (offset - start), table, host_group_.rank(), rank_map.size(),
               rank_map.machines() > 1},
              window.first,
              std::move(lease)};
  owned.ranks_on_machine.fill(-1);
  std::ranges::transform(rank_map.ranks_on(rank_map.machine()), owned.ranks_on_machine.begin(),
                         [](int rank) { return static_cast<std::int16_t>(rank); });
  auto allocation = std::make_shared<const Owned>(std::move(owned));
  const std::scoped_lock lock(mutex_);
  entries_.at(offset).user = allocation;
  return allocation;
}

std::optional<Location> Heap::find(const char* operation, const char* argument, const void* data, std::size_t bytes,
                                   std::shared_ptr<const void>* keep) const {
  if (const auto place = externals_->find(operation, argument, data, bytes, keep)) return place;
  if (const auto address = reinterpret_cast<std::uintptr_t>(data); address < lowest_ || address > highest_)
    return std::nullopt;
  const std::scoped_lock lock(mutex_);
  for (const auto& [start, window] : segments_) {
    const auto spot = window.locate(data, host_group_.rank(), host_group_.size());
    if (!spot) continue;

    const std::size_t offset = start + spot->offset;
    if (const auto after = entries_.upper_bound(offset); after != entries_.begin()) {
      const auto& [begin, entry] = *std::prev(after);
      if (offset - begin <= entry.bytes && !entry.user.expired()) {
        if (bytes <= entry.bytes - (offset - begin)) {
          if (keep != nullptr) *keep = entry.user.lock();
          return Location{
              entry.number,        offset - begin, window.stride, spot->owner, window.of(spot->owner) + spot->offset,
              window.registration, spot->offset};
        }
        throw InvalidArgument(text(operation, ": ", argument, " covers bytes ", offset - begin, " to ",
                                   offset - begin + bytes, " of a symmetric buffer that has ", entry.bytes));
      }
    }
    throw InvalidArgument(
        text(operation, ": ", argument, " is outside every symmetric buffer, or in one that was released"));
  }
  return std::nullopt;
}

std::vector<KnownWindow> Heap::all_windows() const {
  std::vector<KnownWindow> all = inherited_;
  std::erase_if(all, [](const KnownWindow& window) { return window.first.expired(); });
  const auto add = [&](bool is_block, std::uint64_t number, const memory::Window& window) {
    all.push_back({bootstrap::fingerprint(pack(host_group_.id(), is_block, number)), host_group_.members(),
                   window.first, window.bytes, is_block ? window.own : nullptr});
  };
  for (const auto& [number, window] : externals_->windows()) add(true, number, window);
  const std::scoped_lock lock(mutex_);
  for (const auto& [start, window] : segments_) add(false, start, window);
  return all;
}

std::size_t Heap::reserved() const {
  const std::scoped_lock lock(mutex_);
  std::size_t total = 0;
  for (const auto& [start, window] : segments_) total += window.bytes;
  return total;
}

}  // namespace peerheap::heap
