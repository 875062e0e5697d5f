#include "ops/p2p/records.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace peerheap::ops {

using kernel::p2p::Op;
using kernel::p2p::Outcome;

RecordPool::RecordPool(exec::Executor& executor) : executor_(executor) { add_page(1024); }

void RecordPool::add_page(std::size_t messages) {
  auto ops = executor_.allocate_private(messages * sizeof(Op));
  auto outcomes = executor_.allocate_mailbox(messages * sizeof(Outcome));
  const std::scoped_lock lock(shelf_->mutex);
  shelf_->pages.insert(shelf_->pages.end(), {ops, outcomes});
  unused_ = {reinterpret_cast<Op*>(ops.get()), reinterpret_cast<Outcome*>(outcomes.get())};
  left_ = messages;
  total_ += messages;
}

std::shared_ptr<const Records> RecordPool::take(std::size_t messages) {
  const std::size_t room = std::bit_ceil(messages);
  const auto power = static_cast<std::size_t>(std::countr_zero(room));
  auto records = std::make_unique<Records>();
  if (const std::scoped_lock lock(shelf_->mutex); !shelf_->spare.at(power).empty()) {
    *records = shelf_->spare.at(power).back();
    shelf_->spare.at(power).pop_back();
  }
  if (records->ops == nullptr) {
    const std::scoped_lock lock(mutex_);
    if (left_ < room) add_page(std::max(room, total_));
    *records = std::exchange(unused_, {unused_.ops + room, unused_.outcomes + room});
    left_ -= room;
  }
  std::fill_n(records->outcomes, messages, Outcome{});
  return {records.release(), [shelf = shelf_, power, messages](const Records* dropped) {
            const std::unique_ptr<const Records> owner(dropped);
            if (dropped->has_pending(messages)) return;  // a graph has left them so
            const std::scoped_lock lock(shelf->mutex);
            shelf->spare.at(power).push_back(*dropped);
          }};
}

}  // namespace peerheap::ops
