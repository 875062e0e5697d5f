// One round of a halo plan, as one block sees it. A rank writes its faces into its neighbours' inboxes, and reads only
// its own: one hop, and no packing pass. Every block sends before it waits, and a rank's whole grid must be resident.
//
// Who writes what. Each face has a slot in both halves of the receiver's inbox, with one writer, and round n uses half
// n % 2. With `Wire::packets` each word carries its own flag, and nothing is released. With `Wire::payload` a block
// release-stores n into the flag of each part that it has written, which the reader acquires. Flags only grow. A plan
// keeps to one wire, in both directions, and has its own inbox and count of rounds, so plans cannot disturb each other.
//
// Why a half can be reused. A round ends with a NeighbourStep, which no rank finishes before each neighbour has begun
// it, and so has finished round n - 1. A rank sends round n + 1 only after its own round n.
// Every packet of a half is rewritten each time, so all that a reader can find instead of round n's is round n - 2's.
#pragma once

#include "kernel/dense_packets.hpp"
#include "ops/halo/device/args.hpp"
#include "ops/halo/device/neighbour_step.hpp"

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

/// A thread's first item in each direction. In a short exchange it has no other, so where that goes is worked out
/// before the stream's earlier kernels have ended.
struct Head {
  std::byte* sent;  // its tile of packets, less the offset of the round's half; null if it has no such item
  std::byte* received;
  std::byte* halo;  // null unless the face can be moved in whole items
  std::uint32_t at;
  int peer;
  Item item;
};

template <Wire wire, Direction direction, Group G, class Unit = AnyUnit>
class Round {
 public:
  /// Waits for the stream.
  PEERHEAP_HOST_DEVICE Round(const G& group, Grid grid, const HaloArgs& args)
      : group_(group), grid_(grid), args_(args), subgroup_(ThreadSubgroup::of<wire>(group, grid, args.warps)) {
    const FaceTask task = own_first_task();  // tables never change, so this need not wait
    const std::uint32_t at = head_at(task);
    if (wire == Wire::packets && subgroup_.index < args.face_count) {
      has_more_ = at < task.end || subgroup_.index + subgroup_.count < args.face_count;
      if (task.peer != FaceTask::nobody && at < task.end) load_head(task, at);
    }
    wait_for_stream();
    number_ = load<Order::relaxed>(&args.rounds[grid.block]) + 1;
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE const ThreadSubgroup& subgroup() const { return subgroup_; }

  [[nodiscard]] PEERHEAP_HOST_DEVICE Cells cells(std::uint32_t array, const Box& box) const {
    return {args_.arrays[array], box, args_.levels};
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE std::byte* slot(int owner, std::uint64_t offset) const {
    return part_of(owner) + half() + offset;
  }

  PEERHEAP_HOST_DEVICE void greet(const NeighbourStep<G>& step) const {
    step.greet(args_.neighbours, [&](int rank) { return arrivals(rank); });
  }

  PEERHEAP_HOST_DEVICE void meet(NeighbourStep<G>& step) const { step.meet(args_.neighbours, arrivals(comm().rank)); }

  /// After a failure nothing is sent, since the neighbours may still be reading either half.
  PEERHEAP_HOST_DEVICE void send(bool ok) const {
    if constexpr (wire == Wire::packets) {
      if (head_.sent != nullptr && ok)
        DensePackets(head_.sent + half(), number_).send(head_.at % DensePackets::tile, head_.item);
      if (!ok) return;
      for_faces_beyond_head([&](const FaceTask& task) {
        if (task.peer == FaceTask::nobody) return;
        const Cells source = sent(task);
        subgroup_.share(task.begin, task.end, item_bytes, [&](std::uint32_t at) {
          DensePackets(slot(task.peer, task.remote), number_).send(at, source.read<Unit>(at, task.end));
        });
      });
    } else if (group_.all(ok)) {
      for_own_faces(own_first_task(), [&](const FaceTask& task) {
        if (task.peer != FaceTask::nobody)
          sent(task).template copy</*inward=*/false>(subgroup_.lanes, slot(task.peer, task.remote), task.begin,
                                                     task.end);
      });
      group_.sync();
      for_faces_by_lane(subgroup_.index, subgroup_.count, [&](const FaceTask& task) {
        store<Order::synchronizing>(flag(task.peer, task.remote_flag), number_);
      });
    }
  }

  /// With `Wire::payload`: acquires every `every`-th part of the faces, from `first` on.
  PEERHEAP_HOST_DEVICE bool await(NeighbourStep<G>& step, std::uint32_t first, std::uint32_t every) const {
    for_faces_by_lane(first, every, [&](const FaceTask& task) {
      step.template wait_for_counter<Order::synchronizing>(task.peer, flag(comm().rank, task.local_flag), number_);
    });
    return step.sync();
  }

  /// With `Wire::packets`: waits for the item that holds byte `at` of a face.
  PEERHEAP_HOST_DEVICE bool await_item(NeighbourStep<G>& step, int peer, std::uint64_t local, std::uint32_t at,
                                       Item& item) const {
    const DensePackets packets(slot(comm().rank, local), number_);
    return step.wait_in_line([&] { return packets.poll(at, item); }, [&] { return peer; });
  }

  /// Fills the halos.
  PEERHEAP_HOST_DEVICE void receive(NeighbourStep<G>& step) const {
    if (wire == Wire::payload && !await(step, subgroup_.index, subgroup_.count)) return;
    if (head_.sent != nullptr) receive_head(step);
    for_faces_beyond_head([&](const FaceTask& task) {
      const Cells halo = cells(task.halo_array, task.halo);
      if (wire == Wire::payload && task.peer != FaceTask::nobody) {
        halo.copy</*inward=*/true>(subgroup_.lanes, slot(comm().rank, task.local), task.begin, task.end);
        return;
      }
      subgroup_.share(task.begin, task.end, item_bytes, [&](std::uint32_t at) {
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
      fill_cells(subgroup_, cells(task.halo_array, task.halo), task.begin, task.end, 0);
    });
  }

  PEERHEAP_HOST_DEVICE void finish(NeighbourStep<G>& step) const {
    const bool fills = step.finish();
    if (group_.lane() == 0) store<Order::relaxed>(&args_.rounds[grid_.block], number_);
    if (!fills) return;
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
    return reinterpret_cast<Word*>(part_of(owner) + sizeof(Arrivals)) + index;
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE Word* arrivals(int owner) const {
    return reinterpret_cast<Arrivals*>(part_of(owner))->from[number_ & 1];
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE Cells sent(const FaceTask& task) const {
    return direction == Direction::forward ? cells(task.edge_array, task.edge) : cells(task.halo_array, task.halo);
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint64_t half() const { return args_.halves[number_ & 1]; }

  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t head_at(const FaceTask& task) const {
    return task.begin + (static_cast<std::uint32_t>(subgroup_.lanes.lane) * item_bytes);
  }

  /// Waits for the stream. The item is loaded before the round's number is, so that the two latencies overlap.
  PEERHEAP_HOST_DEVICE void load_head(const FaceTask& task, std::uint32_t at) {
    const Cells source = sent(task);
    const Cells halo = cells(task.halo_array, task.halo);
    const bool is_wide = direction == Direction::forward && (std::is_same_v<Unit, Item> || halo.is_wide());
    head_ = {part_of(task.peer) + task.remote + DensePackets::start_of(at),
             part_of(comm().rank) + task.local + DensePackets::start_of(at),
             is_wide ? halo.first() + halo.offset(at) : nullptr,
             at,
             task.peer,
             {}};
    has_more_ = at + subgroup_bytes() < task.end || subgroup_.index + subgroup_.count < args_.face_count;
    head_.item =
        source.template read<Unit>(at, task.end, [&] { wait_for_stream(head_.sent, head_.received, head_.halo); });
  }

  PEERHEAP_HOST_DEVICE void receive_head(NeighbourStep<G>& step) const {
    const auto fetch = [&](Item& item) {
      const DensePackets packets(head_.received + half(), number_);
      return step.wait_in_line([&] { return packets.poll(head_.at % DensePackets::tile, item); },
                               [&] { return head_.peer; });
    };
    if (std::is_same_v<Unit, Item> || head_.halo != nullptr) {
      if (Item item; fetch(item)) item.write(head_.halo);
      return;
    }
    const FaceTask task = own_first_task();
    cells(task.halo_array, task.halo).template write_from<Unit>(head_.at, task.end, fetch);
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t subgroup_bytes() const {
    return static_cast<std::uint32_t>(subgroup_.lanes.size) * item_bytes;
  }

  template <class Function>
  PEERHEAP_HOST_DEVICE void for_faces_beyond_head(Function function) const {
    if (!has_more_) return;
    FaceTask first = own_first_task();
    if (head_.sent != nullptr) first.begin += subgroup_bytes();
    for_own_faces(first, function);
  }

  /// A subgroup that has none gets one that it does not use. Every table has room for one.
  [[nodiscard]] PEERHEAP_HOST_DEVICE FaceTask own_first_task() const {
    return args_.faces[subgroup_.index < args_.face_count ? subgroup_.index : 0];
  }

  /// Tasks are copies, which no store makes the compiler load again.
  template <class Function>
  PEERHEAP_HOST_DEVICE void for_own_faces(FaceTask task, Function function) const {
    PEERHEAP_NO_UNROLL
    for (std::uint32_t index = subgroup_.index; index < args_.face_count;) {
      function(task);
      index += subgroup_.count;
      if (index < args_.face_count) task = args_.faces[index];
    }
  }

  /// One lane for each of those that have a neighbour.
  template <class Function>
  PEERHEAP_HOST_DEVICE void for_faces_by_lane(std::uint32_t first, std::uint32_t every, Function function) const {
    subgroup_.share(first, args_.face_count, every, [&](std::uint32_t index) {
      if (args_.faces[index].peer != FaceTask::nobody) function(args_.faces[index]);
    });
  }

  const G& group_;
  Grid grid_;
  const HaloArgs& args_;
  ThreadSubgroup subgroup_;
  Head head_{};
  bool has_more_ = wire == Wire::payload;
  Word number_;
};

}  // namespace peerheap::kernel
