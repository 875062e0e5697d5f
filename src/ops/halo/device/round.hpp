// One round of a halo plan, as one block sees it. A rank writes its faces into its neighbours' inboxes, and reads only
// its own: one hop, and no packing pass. Every block sends before it waits, and a rank's whole grid must be resident.
//
// Who writes what. Each face has a slot in both halves of the receiver's inbox, with one writer, and round n uses half
// n % 2. With `Wire::packets` each word carries its own flag, and nothing is released. With `Wire::payload` a block
// release-stores n into the flag of each part that it has written, which the reader acquires. Flags only grow. A plan
// keeps to one wire, in both directions, and has its own inbox and count of rounds, so plans cannot disturb each other.
//
// Why a half can be reused. A round ends with a step of the communicator (step.hpp), which no rank finishes before
// every peer has begun it, and so has finished round n - 1. A rank sends round n + 1 only after its own round n.
// Every packet of a half is rewritten each time, so all that a reader can find instead of round n's is round n - 2's.
#pragma once

#include "kernel/dense_packets.hpp"
#include "kernel/step.hpp"
#include "ops/halo/device/args.hpp"

namespace peerheap::kernel {

enum class Wire : std::uint8_t { packets, payload };
enum class Direction : std::uint8_t { forward, reverse };

/// The threads that share a task. Packets need no barrier, so on a GPU half a warp is a subgroup, and else each block.
///
/// A warp's halves take the same part of opposite faces. If rows were split, the end of one lies next to the start of
/// the next, and with the lower face visited one row `ahead`, one access to memory serves both.
struct ThreadSubgroup {
  static constexpr std::uint32_t a_warp = 2;
  static constexpr std::uint32_t size = warp_size / a_warp;

  std::uint32_t index;  // beyond all tasks for a warp that has none
  std::uint32_t count;
  Lanes lanes;

  template <Wire wire, Group G>
  PEERHEAP_HOST_DEVICE static ThreadSubgroup of(const G& group, Grid grid, [[maybe_unused]] std::uint32_t warps) {
    const auto block = static_cast<std::uint32_t>(grid.block);
    const auto blocks = static_cast<std::uint32_t>(grid.blocks);
#if defined(__CUDA_ARCH__)
    if (wire == Wire::packets) {
      const auto lane = static_cast<std::uint32_t>(group.lane());
      const std::uint32_t warp = lane / warp_size;
      return {warp < warps ? (((warp * blocks) + block) * a_warp) + (lane / size % a_warp) : UINT32_MAX,
              warps * blocks * a_warp,
              {static_cast<int>(lane % size), size}};
    }
#endif
    return {block, blocks, lanes_of(group)};
  }

  /// Calls `function` with this thread's positions from `begin` to `end`, each `step` bytes long.
  template <class Function>
  PEERHEAP_HOST_DEVICE void share(std::uint32_t begin, std::uint32_t end, std::uint32_t step, Function function) const {
    PEERHEAP_NO_UNROLL
    for (auto at = begin + (static_cast<std::uint32_t>(lanes.lane) * step); at < end;
         at += static_cast<std::uint32_t>(lanes.size) * step) {
      function(at);
    }
  }
};

/// For paths that are rare or short, where it is the size of the code that counts.
PEERHEAP_COLD void fill_cells(ThreadSubgroup subgroup, Cells cells, std::uint32_t begin, std::uint32_t end,
                              std::uint32_t word) {
  subgroup.share(begin, end, item_bytes,
                 [&](std::uint32_t at) { cells.write(at, end, Item{{word, word, word, word}}); });
}

template <Wire wire, Direction direction, Group G, class Unit = AnyUnit>
class Round {
 public:
  /// Waits for the stream.
  PEERHEAP_HOST_DEVICE Round(const G& group, Grid grid, const HaloArgs& args)
      : group_(group), grid_(grid), args_(args), host_group_(ThreadSubgroup::of<wire>(group, grid, args.warps)) {
    first_task_ = own_first_task();  // tables never change, so this need not wait
    if (wire == Wire::packets && host_group_.index < args.face_count && first_task_.peer != FaceTask::nobody) {
      // Loaded before the round's number is, so that the two latencies overlap.
      head_ = sent(first_task_).template read<Unit>(head_at(), first_task_.end, [] { wait_for_stream(); });
    }
    wait_for_stream();
    number_ = load<Order::relaxed>(&args.rounds[grid.block]) + 1;
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE const ThreadSubgroup& subgroup() const { return host_group_; }

  [[nodiscard]] PEERHEAP_HOST_DEVICE Cells cells(std::uint32_t array, const Box& box) const {
    return {args_.arrays[array], box, args_.levels};
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE std::byte* slot(int owner, std::uint64_t offset) const {
    return part_of(owner) + args_.halves[number_ & 1] + offset;
  }

  /// After a failure nothing is sent, since the neighbours may still be reading either half.
  PEERHEAP_HOST_DEVICE void send(bool ok) const {
    if constexpr (wire == Wire::packets) {
      bool first = true;
      for_own_faces(first_task_, [&](const FaceTask& task) {
        const std::uint32_t head = first ? head_at() : task.end;
        first = false;
        if (task.peer == FaceTask::nobody || !ok) return;
        const Cells source = sent(task);
        host_group_.share(task.begin, task.end, item_bytes, [&](std::uint32_t at) {
          DensePackets(slot(task.peer, task.remote), number_)
              .send(at, at == head ? head_ : source.read<Unit>(at, task.end));
        });
      });
    } else if (group_.all(ok)) {
      for_own_faces(first_task_, [&](const FaceTask& task) {
        if (task.peer != FaceTask::nobody)
          sent(task).template copy</*inward=*/false>(host_group_.lanes, slot(task.peer, task.remote), task.begin,
                                                     task.end);
      });
      group_.sync();
      for_faces_by_lane(host_group_.index, host_group_.count, [&](const FaceTask& task) {
        store<Order::synchronizing>(flag(task.peer, task.remote_flag), number_);
      });
    }
  }

  /// With `Wire::payload`: acquires every `every`-th part of the faces, from `first` on.
  PEERHEAP_HOST_DEVICE bool await(Step<G>& step, std::uint32_t first, std::uint32_t every) const {
    for_faces_by_lane(first, every, [&](const FaceTask& task) {
      const Word* word = flag(comm().rank, task.local_flag);
      step.wait_for([&] { return device::detail::reached(load<Order::synchronizing>(word), number_); },
                    [&] { return int{task.peer}; });
    });
    return step.sync();
  }

  /// With `Wire::packets`: waits for the item that holds byte `at` of a face.
  PEERHEAP_HOST_DEVICE bool await_item(Step<G>& step, int peer, std::uint64_t local, std::uint32_t at,
                                       Item& item) const {
    const DensePackets packets(slot(comm().rank, local), number_);
    return step.wait_for([&] { return packets.poll(at, item); }, [&] { return peer; });
  }

  /// Fills the halos.
  PEERHEAP_HOST_DEVICE void receive(Step<G>& step) const {
    if (wire == Wire::payload && !await(step, host_group_.index, host_group_.count)) return;
    for_own_faces(own_first_task(), [&](const FaceTask& task) {
      const Cells halo = cells(task.halo_array, task.halo);
      if (wire == Wire::payload && task.peer != FaceTask::nobody) {
        halo.copy</*inward=*/true>(host_group_.lanes, slot(comm().rank, task.local), task.begin, task.end);
        return;
      }
      host_group_.share(task.begin, task.end, item_bytes, [&](std::uint32_t at) {
        const bool arrives = wire == Wire::packets && task.peer != FaceTask::nobody;
        halo.write_from<Unit>(at, task.end, [&](Item& item) {
          return arrives ? await_item(step, task.peer, task.local, at, item) : step.ok();
        });
      });
    });
  }

  /// After `send`. With packets each thread clears what it has read itself, and else the block has met since.
  PEERHEAP_HOST_DEVICE void clear_halos() const {
    for_own_faces(own_first_task(), [&](const FaceTask& task) {
      fill_cells(host_group_, cells(task.halo_array, task.halo), task.begin, task.end, 0);
    });
  }

  PEERHEAP_HOST_DEVICE void finish(Step<G>& step) const {
    if (step.sync()) admit_next_kernel();
    if (group_.lane() == 0) store<Order::relaxed>(&args_.rounds[grid_.block], number_);
    if (!step.finish()) return;
    const ThreadSubgroup block{0, 1, lanes_of(group_)};
    PEERHEAP_NO_UNROLL
    for (std::uint32_t index = 0; index < args_.face_count; ++index) {
      const FaceTask& task = args_.faces[index];
      const bool in_edge = direction == Direction::reverse;
      const std::uint32_t array = in_edge ? task.edge_array : task.halo_array;
      if ((args_.floating >> array & 1) == 0 || (in_edge && task.peer == FaceTask::nobody)) continue;
      fill_cells(block, cells(array, in_edge ? task.edge : task.halo), task.begin, task.end, UINT32_MAX);
      group_.sync();  // edges overlap
    }
  }

 private:
  [[nodiscard]] PEERHEAP_HOST_DEVICE const Handle& comm() const { return args_.collective.workspace.comm; }

  [[nodiscard]] PEERHEAP_HOST_DEVICE std::byte* part_of(int owner) const {
    return args_.shared + (static_cast<std::uint32_t>(owner) * args_.peer_stride);
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE Word* flag(int owner, std::uint32_t index) const {
    return reinterpret_cast<Word*>(part_of(owner)) + index;
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE Cells sent(const FaceTask& task) const {
    return direction == Direction::forward ? cells(task.edge_array, task.edge) : cells(task.halo_array, task.halo);
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t head_at() const {
    return first_task_.begin + (static_cast<std::uint32_t>(host_group_.lanes.lane) * item_bytes);
  }

  /// A subgroup that has none gets one that it does not use. Every table has room for one.
  [[nodiscard]] PEERHEAP_HOST_DEVICE FaceTask own_first_task() const {
    return args_.faces[host_group_.index < args_.face_count ? host_group_.index : 0];
  }

  /// Tasks are copies, which no store makes the compiler load again.
  template <class Function>
  PEERHEAP_HOST_DEVICE void for_own_faces(FaceTask task, Function function) const {
    PEERHEAP_NO_UNROLL
    for (std::uint32_t index = host_group_.index; index < args_.face_count;) {
      function(task);
      index += host_group_.count;
      if (index < args_.face_count) task = args_.faces[index];
    }
  }

  /// One lane for each of those that have a neighbour.
  template <class Function>
  PEERHEAP_HOST_DEVICE void for_faces_by_lane(std::uint32_t first, std::uint32_t every, Function function) const {
    host_group_.share(first, args_.face_count, every, [&](std::uint32_t index) {
      if (args_.faces[index].peer != FaceTask::nobody) function(args_.faces[index]);
    });
  }

  const G& group_;
  Grid grid_;
  const HaloArgs& args_;
  ThreadSubgroup host_group_;
  FaceTask first_task_;
  Item head_{};  // with packets: the first item that this thread sends
  Word number_;
};

}  // namespace peerheap::kernel
