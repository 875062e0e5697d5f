#include <cstdint>

#include "support/cuda_check.hpp"
#include "support/pack.hpp"

namespace peerheap::support {
namespace {

struct Copies {
  Rows to[2];
  Rows from[2];
};

template <class Unit>
__global__ void pack(const __grid_constant__ Copies copies, unsigned row_units, unsigned units) {
  const unsigned index = (blockIdx.x * blockDim.x) + threadIdx.x;
  const auto at = [&](const Rows& rows) {
    return reinterpret_cast<Unit*>(rows.first + (index / row_units * rows.pitch)) + (index % row_units);
  };
  if (index < units) *at(copies.to[blockIdx.y]) = *at(copies.from[blockIdx.y]);
}

template <class Unit>
void launch(const Copies& copies, std::size_t row_bytes, std::size_t rows, StreamRef stream) {
  constexpr unsigned threads = 128;
  const auto row_units = static_cast<unsigned>(row_bytes / sizeof(Unit));
  const auto units = static_cast<unsigned>(row_units * rows);
  pack<Unit><<<dim3((units + threads - 1) / threads, 2), threads, 0, stream.cuda()>>>(copies, row_units, units);
  check_cuda(cudaGetLastError());
}

}  // namespace

void enqueue_pack(std::array<Rows, 2> to, std::array<Rows, 2> from, std::size_t row_bytes, std::size_t rows,
                  StreamRef stream) {
  const Copies copies{{to[0], to[1]}, {from[0], from[1]}};
  std::size_t bits = row_bytes;
  for (const Rows& each : {to[0], to[1], from[0], from[1]})
    bits |= reinterpret_cast<std::uintptr_t>(each.first) | each.pitch;
  if (bits % 16 == 0) return launch<uint4>(copies, row_bytes, rows, stream);
  if (bits % 4 == 0) return launch<std::uint32_t>(copies, row_bytes, rows, stream);
  launch<std::uint16_t>(copies, row_bytes, rows, stream);
}

}  // namespace peerheap::support
