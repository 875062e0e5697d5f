#include "solver.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace heat {
namespace {

std::size_t cut(std::size_t side, int part, int parts) {
  return side * static_cast<std::size_t>(part) / static_cast<std::size_t>(parts);
}

/// A hot ring and a warm disc, which both lie across the borders between ranks.
float initial_heat(double y, double x) {
  if (std::abs(std::hypot(y - 0.5, x - 0.5) - 0.33) < 0.04) return 1.0F;
  return std::hypot(y - 0.46, x - 0.53) < 0.1 ? 0.7F : 0.0F;
}

class CpuSolver final : public Solver {
 public:
  CpuSolver(const Block& block, Network network) : block_(block), network_(std::move(network)) {}

  float advance() override {
    float residual = 0;
    for (int iteration = 0; iteration < batch; ++iteration) {
      network_.exchange_halos(now_, {});
      float change = 0;
      for (std::size_t row = 1; row <= block_.rows; ++row) {
        for (std::size_t at = (row * block_.pitch()) + 1; at <= (row * block_.pitch()) + block_.columns; ++at) {
          next_[at] = relaxed(&now_[at], block_.pitch());
          change = std::max(change, std::abs(next_[at] - now_[at]));
        }
      }
      network_.find_largest(&change, &residual, {});
      now_.swap(next_);
    }
    return residual;
  }

  [[nodiscard]] std::vector<float> field() const override { return now_; }

 private:
  Block block_;
  Network network_;
  std::vector<float> now_ = block_.initial_field();
  std::vector<float> next_ = now_;
};

}  // namespace

Block::Block(std::size_t plate_side, int rank, int ranks_down, int ranks_across)
    : side(plate_side),
      down(ranks_down),
      internode(ranks_across),
      first_row(cut(side, rank / internode, down)),
      first_column(cut(side, rank % internode, internode)),
      rows(cut(side, (rank / internode) + 1, down) - first_row),
      columns(cut(side, (rank % internode) + 1, internode) - first_column) {}

std::vector<float> Block::initial_field() const {
  const auto fraction = [&](std::size_t index) { return static_cast<double>(index) / static_cast<double>(side); };
  std::vector<float> field((rows + 2) * pitch());
  for (std::size_t row = 0; row < rows; ++row) {
    for (std::size_t column = 0; column < columns; ++column) {
      field[((row + 1) * pitch()) + column + 1] =
          initial_heat(fraction(first_row + row), fraction(first_column + column));
    }
  }
  return field;
}

Network Network::of(peerheap::Communicator& comm, const Block& block) {
  using namespace peerheap;
  // The plate's border is left as it is.
  const auto halo =
      std::make_shared<Halo>(Halo(comm, {{.type = DataType::float32, .shape = {block.rows + 2, block.pitch()}}},
                                  {{.ranks = block.down, .width = 1}, {.ranks = block.internode, .width = 1}}));
  return {[halo](std::span<float> field, StreamRef stream) { halo->exchange(field, stream); },
          [&comm](const float* own, float* largest, StreamRef stream) {
            all_reduce(comm, {own, 1}, {largest, 1}, stream, {.op = ReduceOp::max});
          }};
}

std::unique_ptr<Solver> Solver::make([[maybe_unused]] peerheap::Communicator& comm, const Block& block,
                                     Network network) {
#if defined(HEAT_HAS_CUDA)
  if (comm.gpu()) return make_gpu_solver(comm, block, std::move(network));
#endif
  return std::make_unique<CpuSolver>(block, std::move(network));
}

}  // namespace heat
