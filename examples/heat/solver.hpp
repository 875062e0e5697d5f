// Jacobi iteration for heat on a square plate whose border is held at 0. Each rank has one padded block of it.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <peerheap/device.hpp>
#include <peerheap/peerheap.hpp>
#include <span>
#include <vector>

namespace heat {

/// Iterations between two looks at the residual. On a GPU they are one graph.
inline constexpr int batch = 100;

/// Reads the halo where the cell is at the block's edge.
PEERHEAP_HOST_DEVICE float relaxed(const float* cell, std::size_t pitch) {
  return 0.25F * ((*(cell - pitch) + cell[pitch]) + (cell[-1] + cell[1]));
}

/// One rank's block of the plate.
struct Block {
  Block(std::size_t plate_side, int rank, int ranks_down, int ranks_across);

  [[nodiscard]] std::size_t pitch() const { return columns + 2; }

  /// With its padding.
  [[nodiscard]] std::vector<float> initial_field() const;

  std::size_t side;
  int down;
  int internode;
  std::size_t first_row;
  std::size_t first_column;
  std::size_t rows;
  std::size_t columns;
};

/// The two things that an iteration asks of the other ranks.
struct Network {
  std::function<void(std::span<float> field, peerheap::StreamRef stream)> exchange_halos;
  std::function<void(const float* own, float* largest, peerheap::StreamRef stream)> find_largest;

  static Network of(peerheap::Communicator& comm, const Block& block);
};

class Solver {
 public:
  /// On the communicator's GPU, or on the CPU.
  static std::unique_ptr<Solver> make(peerheap::Communicator& comm, const Block& block, Network network);
  virtual ~Solver() = default;

  /// Runs a batch, and gives the largest change of any cell of the plate in its last iteration.
  virtual float advance() = 0;

  /// With its padding.
  [[nodiscard]] virtual std::vector<float> field() const = 0;
};

std::unique_ptr<Solver> make_gpu_solver(peerheap::Communicator& comm, const Block& block, Network network);

}  // namespace heat
