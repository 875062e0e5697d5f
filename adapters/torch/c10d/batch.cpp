#include "batch.hpp"

#include <numeric>

namespace peerheap_torch {
namespace {

/// For each message, whether its memory is also another's. NCCL and Gloo allow that, and PyTorch's pipelines do it.
std::vector<bool> find_overlaps(const std::vector<Message>& messages) {
  std::vector<std::size_t> order(messages.size());
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order, [&](std::size_t index) { return messages[index].x.numel() == 0; });
  std::ranges::sort(order, {}, [&](std::size_t index) { return address_of(messages[index].x); });
  std::vector<bool> overlaps(messages.size());
  std::size_t furthest = 0;
  std::uintptr_t end = 0;
  for (const std::size_t index : order) {
    const Tensor& x = messages[index].x;
    if (address_of(x) < end) overlaps[index] = overlaps[furthest] = true;
    if (address_of(x) + x.nbytes() <= end) continue;
    end = address_of(x) + x.nbytes();
    furthest = index;
  }
  return overlaps;
}

}  // namespace

// Users may give `collective_tag` too. Their messages with it travel with each byte as an int32, and no collective's
// has that type. So if the two kinds cross, the result is a Mismatch and never the other's data.
Batch::Batch(Transport& transport, std::span<const Message> messages, From from)
    : moved_(messages.begin(), messages.end()) {
  const auto is_widened = [&](const Message& it) { return from == From::user && it.tag == collective_tag; };
  for (Message& it : moved_) {
    if (!is_widened(it)) {
      it.x = it.sends ? plain(it.x) : destination_for(it.x);
    } else if (it.sends) {
      it.x = bytes_of(plain(it.x)).to(at::kInt);
    } else {
      it.x = at::empty({it.x.numel() * it.x.element_size()}, it.x.options().dtype(at::kInt));
    }
  }
  const std::vector<bool> overlaps = find_overlaps(moved_);
  for (std::size_t index = 0; index < moved_.size(); ++index) {
    Message& it = moved_[index];
    if (it.sends) continue;
    if (overlaps[index]) it.x = at::empty_like(it.x);
    if (!it.x.is_same(messages[index].x)) detours_.push_back({messages[index].x, it.x, is_widened(it)});
  }
  if (from == From::collective) {
    const auto to_self = [&](bool sends) {
      return std::ranges::find_if(moved_,
                                  [&](const auto& it) { return it.peer == transport.rank && it.sends == sends; });
    };
    if (const auto sent = to_self(true); sent != moved_.end()) store(to_self(false)->x, sent->x);
    std::erase_if(moved_, [&](const Message& it) { return it.peer == transport.rank; });
    for (Message& it : moved_) {
      if (it.x.scalar_type() == at::kInt) it.x = bytes_of(it.x);
    }
  }
  request_ = transport.post(moved_);
}

void Batch::unpack() const {
  for (const auto& [x, buffer, widened] : detours_)
    store(x, widened ? buffer.to(at::kByte).view(x.scalar_type()) : buffer);
}

std::vector<c10::Storage> Batch::memory() const {
  std::vector<c10::Storage> all;
  all.reserve(moved_.size() + detours_.size());
  for (const Message& message : moved_) all.push_back(message.x.storage());
  for (const Detour& detour : detours_) all.push_back(detour.x.storage());
  return all;
}

Tensors Batch::release() {
  Tensors all;
  for (Message& message : moved_) all.push_back(std::move(message.x));
  for (Detour& detour : detours_) all.insert(all.end(), {detour.x, detour.buffer});
  moved_.clear();
  detours_.clear();
  return all;
}

}  // namespace peerheap_torch
