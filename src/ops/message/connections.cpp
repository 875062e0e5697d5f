#include "ops/message/connections.hpp"

#include <algorithm>

#include "os/process.hpp"
#include "os/sizes.hpp"
#include "protocol/message/pipe.hpp"

namespace peerheap::ops {
namespace {

using protocol::Ledger;
using protocol::Rows;
using protocol::Slots;

constexpr const char* connecting = "connect";

struct InboxThread : os::SharedThread {
  InboxThread() : SharedThread("peerheap-inbox", std::nullopt) {}
};

constexpr std::size_t largest_ring = 19 * mib;

/// A strand waits for its other end, so several calls of each rank must be resident at once. A user
/// who raises the cap on blocks gets the rank's whole share, of which two fit.
std::uint32_t strands_at(const Site& site) {
  const int room = site.options.max_blocks > default_gpu_blocks ? site.block_budget : site.block_budget / 2;
  return static_cast<std::uint32_t>(
      std::clamp(std::min(site.options.max_blocks, room), 1, int{protocol::strand_limit}));
}

/// On the CPU, a short ring stays in the cache.
std::uint32_t chunk_bytes_at(const Site& site) {
  constexpr std::size_t in_flight = 60 * kib;  // for the 15 warps of a block that copy
  const std::size_t ring = site.gpu ? largest_ring : mib;
  return static_cast<std::uint32_t>(
      std::max(round_down(ring / Rows::in_ring / strands_at(site), in_flight), in_flight));
}

static_assert(round_up(Slots::room + largest_ring, 2 * mib) + round_up(2 * sizeof(Ledger), 2 * mib) <= 32 * mib);

}  // namespace

Connections::Connections(bootstrap::Team& team, const Site& site, memory::Backend& backend, exec::Executor& executor)
    : team_(team),
      backend_(backend),
      executor_(executor),
      strands_(strands_at(site)),
      chunk_bytes_(chunk_bytes_at(site)),
      grant_limit_((2 * static_cast<std::uint32_t>(site.block_budget) / strands_) -
                   1),  // two blocks fit a multiprocessor
      inbox_bytes_(
          round_up(Slots::room + (std::size_t{Rows::in_ring} * strands_ * chunk_bytes_), backend.granularity())) {
  while (std::ssize(pairs_) < team.size()) pairs_.push_back(std::make_unique<Pair>());
  auto& task = task_.emplace(os::per_process<InboxThread>(), [this](bool /*woken*/) {
    team_.answer(connecting, [this](int sender) { return bootstrap::Part{{}, own_inbox(sender)}; });
  });
  team_.on_request([&task] { task.wake(); });
}

Connections::~Connections() { team_.on_request(nullptr); }

std::shared_ptr<const os::Fd> Connections::own_inbox(int sender) {
  Pair& with = pair(sender);
  const std::scoped_lock lock(with.mutex);
  if (!with.own_inbox) with.own_inbox = std::make_shared<const os::Fd>(backend_.create(inbox_bytes_));
  return with.own_inbox;
}

Connections::Way Connections::open(int peer, bool sending) {
  Pair& with = pair(peer);
  Direction& direction = sending ? with.sending : with.receiving;
  const std::scoped_lock lock(direction.mutex);
  if (!direction.inbox) {
    const auto fd = sending && peer != team_.rank() ? team_.ask(connecting, peer).fd : own_inbox(peer);
    if (!fd) os::throw_system_error("cannot receive a peer's memory", EMFILE);
    direction.inbox = backend_.map(std::array{fd->get()}, inbox_bytes_);
  }
  if (!known(peer)) {
    // Not under the lock: clearing them can wait behind a kernel that waits for the peer, which may be asking.
    auto ledgers = executor_.allocate_private(2 * sizeof(Ledger));
    const std::scoped_lock keeping(with.mutex);
    if (!with.ledgers) with.ledgers = std::move(ledgers);
    with.known.store(true, std::memory_order_release);
  }
  return {direction.inbox.get(), reinterpret_cast<Ledger*>(with.ledgers.get()) + (sending ? 0 : 1)};
}

std::size_t Connections::bytes_for(int peer) {
  Pair& with = pair(peer);
  const std::scoped_lock lock(with.mutex);
  return (with.own_inbox ? inbox_bytes_ : 0) + (with.ledgers ? 2 * sizeof(Ledger) : 0);
}

bool Connections::claim_express(int peer, int tag) {
  int owner = 0;
  auto& owners = pair(peer).express_owners;
  return owners.at(static_cast<unsigned>(tag) % owners.size()).compare_exchange_strong(owner, tag + 1) ||
         owner == tag + 1;
}

}  // namespace peerheap::ops
