// Spreads heat over a plate that the ranks share, draws it, and checks it against one rank's solution bit for bit.
//
//   peerheap launch -n 4 -- build/bin/example-heat [SIDE [ITERATIONS]]
#include <algorithm>
#include <charconv>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>

#include "solver.hpp"

namespace {

using peerheap::Communicator;

std::size_t number(std::string_view word) {
  std::size_t value = 0;
  const auto [stop, error] = std::from_chars(word.begin(), word.end(), value);
  if (error != std::errc() || stop != word.end() || value < 1 || value > 1'000'000) {
    throw std::runtime_error("usage: example-heat [SIDE [ITERATIONS]], each from 1 to 1000000");
  }
  return value;
}

/// As near to a square as the number of ranks allows.
heat::Block block_of(const Communicator& comm, std::size_t side) {
  int internode = 1;
  for (int factor = 2; factor * factor <= comm.size(); ++factor)
    internode = comm.size() % factor == 0 ? factor : internode;
  return {side, comm.rank(), comm.size() / internode, internode};
}

/// The whole plate, with this rank's block in it and zeros elsewhere.
std::vector<float> solve(Communicator& comm, std::size_t side, std::size_t iterations, bool shows_progress) {
  const heat::Block block = block_of(comm, side);
  const auto solver = heat::Solver::make(comm, block, heat::Network::of(comm, block));
  const auto start = std::chrono::steady_clock::now();
  for (std::size_t done = heat::batch; done < iterations + heat::batch; done += heat::batch) {
    const float residual = solver->advance();
    const std::chrono::duration<double, std::micro> elapsed = std::chrono::steady_clock::now() - start;
    if (!shows_progress) continue;
    std::printf("\riteration %zu, residual %.3e, %.1f us each  ", done, residual,
                elapsed.count() / static_cast<double>(done));
    (void)std::fflush(stdout);
  }

  const std::vector<float> field = solver->field();
  std::vector<float> plate(side * side);
  for (std::size_t row = 0; row < block.rows; ++row) {
    std::copy_n(&field[((row + 1) * block.pitch()) + 1], block.columns,
                &plate[((block.first_row + row) * side) + block.first_column]);
  }
  return plate;
}

void draw(const std::vector<float>& plate, std::size_t side) {
  constexpr std::string_view shades = " .:-=+*#%@";
  constexpr std::size_t lines = 24;
  const float hottest = std::max(std::ranges::max(plate), 1e-30F);
  for (std::size_t line = 0; line < lines; ++line) {
    std::string text;
    for (std::size_t letter = 0; letter < 2 * lines; ++letter) {
      const float heat =
          plate[((((2 * line) + 1) * side / (2 * lines)) * side) + (((2 * letter) + 1) * side / (4 * lines))];
      text += shades[static_cast<std::size_t>(heat / hottest * (shades.size() - 1))];
    }
    std::printf("|%s|\n", text.c_str());
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::size_t side = argc > 1 ? number(argv[1]) : 512;
  const std::size_t iterations = argc > 2 ? number(argv[2]) : 1000;
  auto comm = Communicator::from_env();
  auto hosts = Communicator::from_env({.memory = peerheap::Memory::host});

  std::vector<float> plate = solve(comm, side, iterations, comm.rank() == 0);
  all_reduce(hosts, plate, plate);  // adding zeros changes no bit
  auto alone = hosts.split(comm.rank() == 0 ? std::optional(0) : std::nullopt);
  if (!alone) return 0;

  std::printf("\n");
  draw(plate, side);
  const std::vector<float> expected = solve(*alone, side, iterations, false);
  const bool same = std::memcmp(plate.data(), expected.data(), plate.size() * sizeof(float)) == 0;
  std::printf("The field of %d ranks on the %s %s one rank's on the CPU, bit for bit.\n", comm.size(),
              comm.gpu() ? "GPU" : "CPU", same ? "equals" : "DOES NOT EQUAL");
  return same ? 0 : 1;
} catch (const std::exception& error) {
  (void)std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
