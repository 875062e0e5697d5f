// Works out the launches and copies of a call's messages. Pure logic.
#pragma once

#include <list>
#include <span>

#include "exec/task_sequence.hpp"
#include "ops/p2p/device/progress.hpp"

namespace peerheap::ops {

/// The blocks that move an eager message when its peer is on time, if it can have that many.
std::size_t blocks_for_eager(std::size_t bytes, std::size_t most);

/// A launch of the progress kernel, which points to `args`.
exec::Launch progress_launch(const kernel::p2p::ProgressKernel::Args& args, int blocks);

class LaunchPlan {
 public:
  using Call = kernel::p2p::Call;
  using Descriptor = kernel::p2p::Descriptor;

  /// `blocks` are those for a large message.
  LaunchPlan(const Call& call, int blocks) : call_(call), blocks_(blocks) {}
  LaunchPlan(const LaunchPlan&) = delete;
  LaunchPlan& operator=(const LaunchPlan&) = delete;

  /// Posts them, and then goes on as the call's role says.
  void post(std::span<const Descriptor> messages);

  /// For a call that has been posted, and has so many messages that may be large.
  void follow(std::size_t large);

  /// Its launches point into this object.
  exec::TaskSequence sequence{};

 private:
  bool post_eagerly(std::span<const Descriptor> messages);
  void add_launches(const kernel::p2p::ProgressKernel::Args& args, std::size_t large);
  void add_copies(const kernel::p2p::ProgressKernel::Args& args, const Descriptor& message);

  Call call_;
  int blocks_;
  kernel::p2p::CallWith<4> eager_;
  std::list<kernel::p2p::ProgressKernel::Args> launches_;
};

}  // namespace peerheap::ops
