#include "base/os/interrupt.hpp"

#include <utility>

namespace peerheap::os {
namespace {

thread_local Interruptible* innermost = nullptr;

}  // namespace

Interruptible::Interruptible(std::function<bool()> should_stop) noexcept
    : should_stop_(std::move(should_stop)), outer_(std::exchange(innermost, this)) {}

Interruptible::~Interruptible() { innermost = outer_; }

bool interrupted() noexcept {
  Interruptible* scope = innermost;
  if (scope == nullptr) return false;
  const auto now = std::chrono::steady_clock::now();
  if (scope->stopped_ || now < scope->next_) return scope->stopped_;
  const bool just_begun = scope->next_ == decltype(now){};
  scope->next_ = now + interrupt_period;
  if (just_begun) return false;

  innermost = nullptr;  // what `should_stop` runs may wait too
  scope->stopped_ = scope->should_stop_();
  innermost = scope;
  return scope->stopped_;
}

}  // namespace peerheap::os
