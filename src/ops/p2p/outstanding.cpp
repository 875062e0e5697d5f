#include "ops/p2p/outstanding.hpp"

#include <algorithm>

namespace peerheap::ops {
namespace {

std::uint8_t counter_of(const Outstanding::Descriptor& message) {
  return static_cast<std::uint8_t>((2 * message.peer) + (message.sends ? 1 : 0));
}

}  // namespace

const Outstanding::Descriptor* Outstanding::first_excess(std::span<const Descriptor> messages) {
  const std::scoped_lock lock(mutex_);
  const auto find = [&] {
    auto counts = counts_;
    return std::ranges::find_if(messages, [&](const auto& it) { return ++counts.at(counter_of(it)) > request_limit; });
  };
  if (find() == messages.end()) return nullptr;
  sweep();
  const auto excess = find();
  return excess != messages.end() ? &*excess : nullptr;
}

void Outstanding::add(std::shared_ptr<const exec::Completion> end, const PostedBatch& posted_batch,
                      std::span<const Descriptor> counted) {
  const std::uint64_t stream = end->holds;
  Use use{std::move(end), posted_batch.records, posted_batch.messages, std::vector<std::uint8_t>(counted.size())};
  std::ranges::transform(counted, use.counters.begin(), counter_of);
  for (const Descriptor& message : counted) {
    const auto address = reinterpret_cast<std::uintptr_t>(message.data);
    if (message.bytes == 0) continue;
    use.lowest = std::min(use.lowest, address);
    use.past_highest = std::max(use.past_highest, address + message.bytes);
  }
  const std::scoped_lock lock(mutex_);
  if (uses_ >= sweep_at_) sweep();
  for (const std::uint8_t counter : use.counters) ++counts_.at(counter);
  by_stream_[{stream, std::this_thread::get_id()}].push_back(std::move(use));
  ++uses_;
}

bool Outstanding::overlaps(std::span<const std::byte> memory) {
  const auto first = reinterpret_cast<std::uintptr_t>(memory.data());
  const auto touches = [&](const Use& use) { return use.lowest < first + memory.size() && first < use.past_highest; };
  const std::scoped_lock lock(mutex_);
  sweep();
  return std::ranges::any_of(by_stream_, [&](const auto& entry) { return std::ranges::any_of(entry.second, touches); });
}

void Outstanding::sweep() {
  const auto has_passed = [](const Use& use) { return !use.end || use.end->passed(); };
  for (auto& [key, uses] : by_stream_) {
    const std::uint64_t stream = key.first;
    // Asking CUDA takes a microsecond, and a stream's launches end in order.
    const auto passed = stream != 0 ? std::ranges::partition_point(uses, has_passed) : uses.end();
    for (Use& use : std::span(uses.begin(), passed)) {
      if (stream != 0 || has_passed(use)) use.end = nullptr;
    }
    uses_ -= std::erase_if(uses, [this](const Use& use) {
      if (use.end || use.records->has_pending(use.messages)) return false;
      for (const std::uint8_t counter : use.counters) --counts_.at(counter);
      return true;
    });
  }
  std::erase_if(by_stream_, [](const auto& entry) { return entry.second.empty(); });
  sweep_at_ = (2 * uses_) + 32;
}

}  // namespace peerheap::ops
