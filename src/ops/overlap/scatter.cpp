// A rank copies piece k of each peer's rows into that peer's staging area and enters barrier k, and the peer then
// reduces it. A rank enters barrier k + 1 only once it has reduced piece k, and piece k + 2 is sent after that barrier.
#include "kernel/kernels.hpp"
#include "ops/overlap/relay.hpp"

namespace peerheap::ops {

Mark reduce_scatter_by_copies(Relay& relay, const Sharding& sharding, const std::byte* input, std::byte* output,
                              const std::vector<Box>& bands, const Produce& produce) {
  using exec::Track;
  const CollectiveCall& call = relay.call;
  const std::size_t self = call.self();
  const ReduceOp op = call.description.op;
  const auto kernel =
      protocol::CommonKernels::reducing_id<protocol::ReduceSlabs>(call.description.type(), op, call.context().size());

  // More reads from host memory than fill the link would starve the copies that go the other way.
  const int most_blocks = call.context().workspace().in_host_memory && call.context().site().gpu
                              ? std::max(8 / call.context().site().neighbours.on_gpu, 1)
                              : protocol::block_limit;

  relay.meet();
  std::size_t number = 0;
  Mark reduced = exec::Schedule::none;
  std::vector<Mark> made(call.ranks());
  for (const Box& band : bands) {
    for (const std::size_t peer : relay.peers()) made[peer] = produce(peer, band);
    made[self] = produce(self, band);
    for (const Box& piece : sharding.pieces(band, relay.slot_bytes())) {
      for (const std::size_t peer : relay.peers()) {
        const Box part = piece.within(sharding.shard_pitch(peer));
        if (part.empty()) continue;
        relay.schedule.add(exec::Copy{relay.slot(number, peer, self), input + sharding.in_whole(peer, part),
                                      part.length, part.slabs, staged_pitch(piece), sharding.whole_pitch()},
                           Track::side, {made[peer]});
      }
      const Mark met = relay.meet(reduced);
      if (const Box own = piece.within(sharding.shard_pitch(self)); !own.empty()) {
        const protocol::ReduceSlabsArgs args{.workspace = call.context().workspace(),
                                             .received = relay.slot(number, self),
                                             .received_stride = relay.slot_bytes(),
                                             .own = input + sharding.in_whole(self, own),
                                             .output = output + sharding.in_shard(self, own),
                                             .received_pitch = staged_pitch(piece),
                                             .own_pitch = sharding.whole_pitch(),
                                             .output_pitch = sharding.shard_pitch(self),
                                             .slabs = {own.slabs, own.length},
                                             .op = op};
        const int blocks = std::min(call.context().copy_blocks(own.slabs * own.length), most_blocks);
        reduced = relay.schedule.add(
            exec::Launch{kernel, &args, sizeof(args), exec::Ordering::stream, blocks, protocol::block_threads},
            Track::second_side, {met, made[self]});
      }
      ++number;
    }
  }
  return relay.close(reduced);
}

}  // namespace peerheap::ops
