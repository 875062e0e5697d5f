// Works out the launches and copies of a call's messages. Pure logic.
#pragma once

#include <list>
#include <span>

#include "exec/task_sequence.hpp"
#include "ops/p2p/device/buffered.hpp"

namespace peerheap::ops {

/// The blocks that move an eager message when its peer is on time, if it can have that many.
std::size_t blocks_for_eager(std::size_t bytes, std::size_t most);

/// A launch of the progress kernel, which points to `args`.
exec::Launch progress_launch(const kernel::p2p::ProgressKernel::Args& args, int blocks);

/// Whether they are few, and each has a queue to itself and a size that is known.
bool may_skip_engine(std::span<const kernel::p2p::Descriptor> messages);

/// Of a call's buffered messages, those that a launch is kept in reserve for. A send hardly ever has to wait.
std::size_t late_among_buffered(std::span<const kernel::p2p::Descriptor> messages);

class LaunchPlan {
 public:
  using Call = kernel::p2p::Call;
  using Descriptor = kernel::p2p::Descriptor;

  /// `blocks` are those for a large message, and `quick_blocks` the most for the eager and buffered kernels.
  LaunchPlan(const Call& call, int blocks, int quick_blocks = 0)
      : call_(call), blocks_(blocks), quick_blocks_(quick_blocks) {}
  LaunchPlan(const LaunchPlan&) = delete;
  LaunchPlan& operator=(const LaunchPlan&) = delete;

  /// Posts them, and then goes on as the call's role says.
  void post(std::span<const Descriptor> messages);

  /// The same for a call that `may_skip_engine`, where each message has the buffers that it may take.
  void post_buffered(std::span<const Descriptor> messages, std::span<std::byte* const> buffers);

  /// For a call that has been posted, and has so many messages that may be large and late. `has_waited` says that its
  /// post has already been the first launch of a wait.
  void follow(std::size_t large, bool has_waited = false);

  /// Its launches point into this object.
  exec::TaskSequence sequence{};

 private:
  void add_keys(std::span<const Descriptor> messages);
  bool post_eagerly(std::span<const Descriptor> messages);
  void add_launches(const kernel::p2p::ProgressKernel::Args& args, std::size_t large);
  void add_copies(const kernel::p2p::ProgressKernel::Args& args, const Descriptor& message);

  Call call_;
  int blocks_;
  int quick_blocks_;
  kernel::p2p::CallWith<4> eager_;
  kernel::p2p::BufferedKernel::Args buffered_;
  std::list<kernel::p2p::ProgressKernel::Args> launches_;
};

}  // namespace peerheap::ops
