// The reverse exchange: halos go back to their owners, and are added there. round.hpp has the protocol.
//
// A cell near a corner gets an addend from several faces. The plan cuts the edges into boxes whose cells all have the
// same ones, and one thread gathers a cell's addends in the plan's order, so there are no atomics and the bits never
// vary.
#pragma once

#include "kernel/accumulator.hpp"
#include "ops/halo/device/round.hpp"

namespace peerheap::kernel {

template <Wire wire>
struct HaloReverse {
  using Args = HaloArgs;

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    const Round<wire, Direction::reverse, G> round(group, grid, args);
    NeighbourStep<G> step(group, grid, args.collective);
    round.greet(step);
    round.send(step.ok());
    if (step.ok()) round.clear_halos();
    round.meet(step);
    if (wire == Wire::packets || round.await(step, 0, 1)) {
      PEERHEAP_NO_UNROLL
      for (std::uint32_t index = round.subgroup().index; index < args.sum_count; index += round.subgroup().count) {
        const SumTask task = args.sums[index];
        round.subgroup().share(task.begin, task.end, task.step,
                               [&](std::uint32_t at) { add(round, step, args, task, at); });
      }
    }
    round.finish(step);
  }

 private:
  template <class Round, Group G>
  PEERHEAP_HOST_DEVICE static void add(const Round& round, NeighbourStep<G>& step, const Args& args,
                                       const SumTask& task, std::uint32_t at) {
    const Cells cells = round.cells(task.array, task.cells);
    const std::uint32_t end = at + task.step < task.end ? at + task.step : task.end;
    Total total{};
    PEERHEAP_NO_UNROLL
    for (std::uint32_t term = 0; term <= task.addends; ++term) {
      const Addend addend = args.addends[task.first_addend + (term == 0 ? 0 : term - 1)];
      Item item{};
      if (term == 0 || wire == Wire::payload) {
        const Cells inbox(round.slot(args.collective.workspace.comm.rank, addend.local), addend.cells, args.levels);
        item = (term == 0 ? cells : inbox).read(at, end);
      } else {
        // The step is so short that its bytes lie together in one packet.
        const auto position =
            static_cast<std::uint32_t>(addend.cells.origin + Cells(nullptr, addend.cells, args.levels).offset(at));
        round.await_item(step, addend.peer, addend.local, position, item);
        item = from_byte(item, position % item_bytes);
      }
      with_accumulator(task.type, total, [&](auto& sum) { sum.take(static_cast<int>(term), item); });
    }
    Item result;
    with_accumulator(task.type, total, [&](auto& sum) { result = sum.result(1); });
    if (step.ok()) cells.write(at, end, result);
  }

  /// The bytes of an accumulator of any type. With the choice of type inside the loop, its loads are compiled once.
  struct Total {
    std::uint32_t word[8];
  };

  template <class Function>
  PEERHEAP_HOST_DEVICE static void with_accumulator(DataType type, Total& total, Function function) {
    const auto as = [&]<class T>() {
      Accumulator<Reduction<T, Specialization::sum_of_2>, item_bytes> sum;
      static_assert(sizeof(sum.values()) <= sizeof(Total));
      std::memcpy(&sum.values(), &total, sizeof(sum.values()));
      function(sum);
      std::memcpy(&total, &sum.values(), sizeof(sum.values()));
    };
    visit_basic(type, as);
  }

  /// Moves the bytes from `first` on to the front. `first` is a multiple of how many of them are wanted.
  PEERHEAP_HOST_DEVICE static Item from_byte(const Item& item, std::uint32_t first) {
    const auto words = same_bits<WordPair>(item);
    return same_bits<Item>(WordPair{(first < 8 ? words.first : words.second) >> (first % 8 * 8), words.second});
  }
};

}  // namespace peerheap::kernel
