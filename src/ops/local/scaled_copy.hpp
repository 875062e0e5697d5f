// A copy that may multiply. It waits for nobody.
#pragma once

#include "kernel/accumulator.hpp"
#include "kernel/local.hpp"

namespace peerheap::kernel {

struct ScaledCopy {
  using Vector = Chunk<16>;

  struct Args {
    std::byte* output;
    const std::byte* input;
    std::size_t bytes;
    const std::byte* factor;  // or null, for `given_factor`
    std::uint64_t given_factor;
    std::uint32_t element_bytes;
    DataType type;
  };

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    wait_for_stream();
    const Vector factors = repeated_factor(args);
    Slabs{1, args.bytes}.for_each_part(grid, [&](std::size_t /*slab*/, Range part) {
      const std::size_t end = part.begin + part.bytes;
      PEERHEAP_NO_UNROLL
      for (std::size_t at = part.begin + (sizeof(Vector) * static_cast<unsigned>(group.lane())); at < end;
           at += sizeof(Vector) * static_cast<unsigned>(group.size())) {
        Accumulator<AnyReduction, sizeof(Vector)> product({ReduceOp::product, args.type});
        product.take(0, Vector::read(args.input + at, end - at));
        product.take(1, factors);
        product.result(2).write(args.output + at, end - at);
      }
    });
  }

 private:
  PEERHEAP_HOST_DEVICE static Vector repeated_factor(const Args& args) {
    Word word =
        args.factor != nullptr ? same_bits<Word>(Chunk<8>::read(args.factor, args.element_bytes)) : args.given_factor;
    for (std::uint32_t bits = 8 * args.element_bytes; bits < 64; bits *= 2) word |= word << bits;
    return same_bits<Vector>(WordPair{word, word});
  }
};

}  // namespace peerheap::kernel
