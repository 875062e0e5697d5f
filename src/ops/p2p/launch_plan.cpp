#include "ops/p2p/launch_plan.hpp"

#include <algorithm>
#include <ranges>

#include "base/sizes.hpp"
#include "ops/p2p/kernels.hpp"

namespace peerheap::ops {
namespace {

namespace p2p = kernel::p2p;
using ProgressArgs = p2p::ProgressKernel::Args;

// A late large message takes a launch, for its blocks. Any beyond these get one block, unless a poller has more.
constexpr std::size_t most_further_launches = 4;

std::uint64_t key_of(std::uint32_t tag, int peer, bool sends) {
  return (std::uint64_t{tag} << 8) | (static_cast<std::uint64_t>(peer) << 1) | (sends ? 1 : 0);
}

}  // namespace

std::size_t blocks_for_eager(std::size_t bytes, std::size_t most) {
  return std::clamp<std::size_t>(divide_up(bytes, std::size_t{kernel::block_threads} * kernel::item_bytes), 1, most);
}

exec::Launch progress_launch(const ProgressArgs& args, int blocks) {
  return {kernel::P2pKernels::id<p2p::ProgressKernel>(),
          &args,
          sizeof(args),
          exec::Ordering::stream,
          blocks,
          kernel::block_threads};
}

bool may_skip_engine(std::span<const p2p::Descriptor> messages) {
  const auto key = [](const p2p::Descriptor& message) { return key_of(message.tag, message.peer, message.sends); };
  return messages.size() <= p2p::EagerKernel::Args::limit &&
         std::ranges::none_of(messages, [&](const p2p::Descriptor& message) {
           return message.up_to || message.peer == p2p::any_peer || message.queue == p2p::shared_queue ||
                  std::ranges::count(messages, key(message), key) > 1;
         });
}

std::size_t late_among_buffered(std::span<const p2p::Descriptor> messages) {
  return std::max<std::size_t>(static_cast<std::size_t>(std::ranges::count(messages, false, &p2p::Descriptor::sends)),
                               1);
}

void LaunchPlan::add_keys(std::span<const Descriptor> messages) {
  for (const Descriptor& message : messages) {
    const bool any = message.peer == p2p::any_peer;
    for (int peer = any ? 0 : message.peer; peer < (any ? call_.at.comm.size : message.peer + 1); ++peer)
      sequence.keys.push_back(key_of(message.tag, peer, message.sends));
  }
}

void LaunchPlan::post(std::span<const Descriptor> messages) {
  add_keys(messages);
  if (post_eagerly(messages)) return;

  for (std::size_t first = 0; first < messages.size(); first += ProgressArgs::limit) {
    const std::span part = messages.subspan(first, std::min<std::size_t>(ProgressArgs::limit, messages.size() - first));
    ProgressArgs& args = launches_.emplace_back(ProgressArgs{call_});
    args.first = static_cast<std::uint32_t>(first);
    args.count = static_cast<std::uint32_t>(part.size());
    std::ranges::copy(part, args.messages);
    if (first + part.size() < messages.size()) {
      args.role = p2p::Role::post;
      args.has_poller = false;
      add_launches(args, 0);
    } else if (const auto copied = std::ranges::find_if(messages, &Descriptor::by_engine); copied != messages.end()) {
      args.by_engine = static_cast<std::int32_t>(copied - messages.begin());
      add_copies(args, *copied);
    } else {
      const auto large = static_cast<std::size_t>(std::ranges::count_if(messages, &Descriptor::may_be_large));
      add_launches(args, args.role == p2p::Role::post ? 0 : large);
    }
  }
}

void LaunchPlan::post_buffered(std::span<const Descriptor> messages, std::span<std::byte* const> buffers) {
  const int blocks = quick_blocks_;
  add_keys(messages);
  static_cast<Call&>(buffered_) = call_;
  buffered_.count = static_cast<std::uint32_t>(messages.size());
  std::ranges::copy(messages, buffered_.messages);
  std::ranges::copy(buffers, buffered_.buffers);
  for (std::size_t i = 0; i < messages.size(); ++i)
    buffered_.message_blocks |= static_cast<kernel::Word>(blocks) << (16 * i);

  // If it has to wait, it makes way for the blocks of the next launch once a message begins to move.
  const bool waits = call_.role == p2p::Role::wait && blocks > 1;
  sequence.tasks.emplace_back(exec::Launch{kernel::P2pKernels::id<p2p::BufferedKernel>(), &buffered_, sizeof(buffered_),
                                           exec::Ordering::stream, blocks, kernel::block_threads,
                                           waits || call_.role == p2p::Role::post_in_graph ? 2U : 1U, 0, 1});
  if (waits) follow(late_among_buffered(messages), /*has_waited=*/true);
}

void LaunchPlan::follow(std::size_t large, bool has_waited) {
  add_launches(launches_.emplace_back(ProgressArgs{call_}), large);
  auto& launch = std::get<exec::Launch>(sequence.tasks.back());
  if (has_waited && launch.pieces > 1) launch.first_piece = 1;
}

bool LaunchPlan::post_eagerly(std::span<const Descriptor> messages) {
  const auto most = static_cast<std::size_t>(quick_blocks_);
  if (messages.size() > most || std::ranges::any_of(messages, &Descriptor::may_be_large) || !may_skip_engine(messages))
    return false;

  static_cast<Call&>(eager_) = call_;
  eager_.count = static_cast<std::uint32_t>(messages.size());
  std::ranges::copy(messages, eager_.messages);
  std::size_t blocks = 0;
  for (const Descriptor& message : messages | std::views::reverse) {
    const std::size_t own = blocks_for_eager(message.bytes, most / messages.size());
    eager_.message_blocks = (eager_.message_blocks << 16) | own;
    blocks += own;
  }
  const bool short_ones = std::ranges::max(messages, {}, &Descriptor::bytes).bytes <= 4 * kib;
  sequence.tasks.emplace_back(exec::Launch{kernel::P2pKernels::id<p2p::EagerKernel>(), &eager_, sizeof(eager_),
                                           exec::Ordering::stream, static_cast<int>(blocks),
                                           short_ones ? kernel::block_threads / 2 : kernel::block_threads});
  return true;
}

void LaunchPlan::add_launches(const ProgressArgs& args, std::size_t large) {
  exec::Launch launch = progress_launch(args, large != 0 ? blocks_ : 1);
  if (args.role == p2p::Role::wait && blocks_ > 1)
    launch.end_piece = launch.pieces = 1 + static_cast<std::uint32_t>(std::min(large, most_further_launches));
  if (args.role == p2p::Role::post_in_graph && large != 0)
    launch.pieces = 2;  // if it waits, the wait's launches follow
  sequence.tasks.emplace_back(launch);
}

void LaunchPlan::add_copies(const ProgressArgs& args, const Descriptor& message) {
  const auto rows = p2p::Rows::of(call_.at, message.bytes);
  const std::size_t segment_bytes = p2p::Rows::in_segment * rows.row_bytes();
  const auto segments = static_cast<std::uint32_t>(divide_up(message.bytes, segment_bytes));
  for (std::uint32_t segment = 0; segment <= segments; ++segment) {
    exec::Launch launch = progress_launch(args, 1);
    launch.pieces = 1 + segments;
    launch.first_piece = segment;
    launch.end_piece = segment + 1;
    sequence.tasks.emplace_back(launch);
    if (segment == segments) break;
    const kernel::Range part = kernel::share_of(message.bytes, segment_bytes, segment);
    std::byte* own = message.data + part.begin;
    std::byte* place = message.slots + rows.in_ring(segment * p2p::Rows::in_segment);
    sequence.tasks.emplace_back(exec::Copy{message.sends ? place : own, message.sends ? own : place, part.bytes});
  }
}

}  // namespace peerheap::ops
