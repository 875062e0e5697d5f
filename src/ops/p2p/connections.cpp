#include "ops/p2p/connections.hpp"

#include <algorithm>

#include "base/os/process.hpp"
#include "base/sizes.hpp"

namespace peerheap::ops {
namespace {

using p2p::SizeClass;

constexpr const char* connecting = "connect";

struct InboxThread : os::SharedThread {
  InboxThread() : SharedThread("peerheap-inbox", std::nullopt) {}
};

constexpr std::size_t largest_ring = 18 * mib;
constexpr std::size_t store_bytes = p2p::unexpected_limit * sizeof(p2p::Unexpected);

/// Half of the rank's share leaves room for a poller beside a wait. A user who raises the cap on blocks gets all of
/// it.
int blocks_at(const runtime::Topology& topology) {
  const int room =
      topology.options.max_blocks > runtime::default_gpu_blocks ? topology.block_budget : topology.block_budget / 2;
  return std::clamp(std::min(topology.options.max_blocks, room), 1, int{p2p::channel_limit});
}

/// On the CPU, a short ring stays in the cache.
std::uint32_t chunk_bytes_at(const runtime::Topology& topology, std::uint32_t channels) {
  constexpr std::size_t in_flight = 60 * kib;  // for the 15 warps of a block that copy
  const std::size_t ring = topology.gpu ? largest_ring : mib;
  return static_cast<std::uint32_t>(std::max(round_down(ring / p2p::ring_rows / channels, in_flight), in_flight));
}

bool claim(std::atomic<std::uint32_t>& owner, std::uint32_t tag) {
  std::uint32_t found = 0;
  return owner.compare_exchange_strong(found, tag + 1) || found == tag + 1;
}

void tell(kernel::Word& word, const std::byte* address) {
  kernel::store<kernel::Order::synchronizing>(&word, reinterpret_cast<kernel::Word>(address));
}

}  // namespace

Connections::Connections(bootstrap::HostGroup& host_group, const runtime::Topology& topology, memory::Backend& backend,
                         exec::Executor& executor, p2p::HostWords& host)
    : host_group_(host_group),
      backend_(backend),
      executor_(executor),
      host_(host),
      blocks_(blocks_at(topology)),
      channels_(static_cast<std::uint32_t>(blocks_ > 8 ? blocks_ - 1 : blocks_)),
      chunk_bytes_(chunk_bytes_at(topology, channels_)),
      buffer_bytes_(static_cast<std::uint32_t>(topology.gpu ? 8 * mib : 512 * kib)),
      // A few fill the link to host memory, and their polls of one word there take turns.
      quick_blocks_(topology.link == Link::pinned ? std::min(blocks_, 4) : blocks_),
      pairs_(static_cast<std::size_t>(host_group.size())) {
  auto& task = task_.emplace(os::per_process<InboxThread>(), [this](bool /*woken*/) {
    host_group_.answer(connecting, [this](int sender, std::uint8_t size) {
      return bootstrap::Part{{}, own_memory(sender, static_cast<SizeClass>(size % p2p::size_classes))};
    });
  });
  host_group_.on_request([&task] { task.wake(); });
}

Connections::~Connections() { host_group_.on_request(nullptr); }

bool Connections::stop_answering() {
  host_group_.on_request(nullptr);
  task_.reset();
  return in_use_;
}

Connections::Layout Connections::layout_of(SizeClass size) const {
  std::size_t part = std::size_t{p2p::Slots::count(size)} * p2p::Slots::room(size);
  if (size == SizeClass::large) part = std::size_t{p2p::ring_rows} * channels_ * chunk_bytes_;
  if (size == SizeClass::buffered) part = std::size_t{p2p::Slots::per_queue} * buffer_bytes_;
  const std::size_t bytes = round_up(part, backend_.granularity());
  return {part, static_cast<int>(bytes / part), bytes};
}

std::shared_ptr<const os::Fd> Connections::own_memory(int sender, SizeClass size) {
  const Layout layout = layout_of(size);
  Pair& first = pair(sender / layout.parts * layout.parts);
  const std::scoped_lock lock(first.mutex);
  auto& own = first.own.at(static_cast<std::size_t>(size));
  if (!own) own = std::make_shared<const os::Fd>(backend_.create(layout.bytes));
  in_use_ = true;
  return own;
}

void Connections::make_store(int sender) {
  Pair& with = pair(sender);
  const std::scoped_lock lock(with.mutex);
  if (with.unexpected) return;
  with.unexpected = executor_.allocate_uninitialized(store_bytes);
  tell(host_.stores[sender], with.unexpected.get());
}

std::byte* Connections::open(int peer, bool sending, SizeClass size) {
  const auto index = static_cast<std::uint8_t>(size);
  Part& part = (sending ? pair(peer).sending : pair(peer).receiving).at(index);
  if (std::byte* known = part.address.load(std::memory_order_acquire)) return known;
  const std::scoped_lock lock(part.mutex);
  if (part.mapping) return part.address;

  if (!sending) make_store(peer);
  const int sender = sending ? host_group_.rank() : peer;
  const auto fd = sending && peer != sender ? host_group_.ask(connecting, peer, index).fd : own_memory(sender, size);
  if (!fd) os::throw_system_error("cannot receive a peer's memory", EMFILE);
  const Layout layout = layout_of(size);
  part.mapping = backend_.map(std::array{fd->get()}, layout.bytes);
  std::byte* address = part.mapping.get() + (static_cast<std::size_t>(sender % layout.parts) * layout.part_bytes);
  tell(host_.inboxes[peer][sending ? 1 : 0][index], address);
  in_use_ = true;
  part.address.store(address, std::memory_order_release);
  return address;
}

std::size_t Connections::bytes_for(int peer) {
  std::size_t total = 0;
  for (std::uint8_t index = 0; index < p2p::size_classes; ++index) {
    const Layout layout = layout_of(static_cast<SizeClass>(index));
    const int first = peer / layout.parts * layout.parts;
    const std::scoped_lock lock(pair(first).mutex);
    const bool is_used =
        layout.parts == 1 ? pair(first).own.at(index) != nullptr : pair(peer).receiving.at(index).address != nullptr;
    if (is_used) total += layout.bytes / static_cast<std::size_t>(std::min(layout.parts, host_group_.size() - first));
  }
  const std::scoped_lock lock(pair(peer).mutex);
  return total + (pair(peer).unexpected ? store_bytes : 0);
}

std::uint8_t Connections::queue_for(int peer, std::uint32_t tag) {
  const std::uint32_t queue = p2p::queue_for(tag);
  return static_cast<std::uint8_t>(claim(pair(peer).queue_owners.at(queue), tag) ? queue : p2p::shared_queue);
}

bool Connections::claim_buffers(int peer, std::uint32_t tag) { return claim(pair(peer).buffer_owner, tag); }

}  // namespace peerheap::ops
