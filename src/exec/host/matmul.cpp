#include "exec/host/matmul.hpp"

#include <algorithm>
#include <array>
#include <vector>

#include "base/data_types.hpp"
#include "kernel/float8.hpp"

namespace peerheap::exec {
namespace {

template <class T>
float element(const void* array, std::size_t index) {
  T value;
  std::memcpy(&value, static_cast<const std::byte*>(array) + (index * sizeof(T)), sizeof(T));
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    return kernel::widen(value);
  }
}

template <class T>
void set_element(void* array, std::size_t index, float wide) {
  T value;
  if constexpr (std::is_same_v<T, float>) {
    value = wide;
  } else {
    value.bits = static_cast<std::uint16_t>(kernel::narrow<T>(wide));
  }
  std::memcpy(static_cast<std::byte*>(array) + (index * sizeof(T)), &value, sizeof(T));
}

/// Takes a few columns of the weight at a time, widened, so that a row's sums stay in vector registers.
template <class Operand, class T>
void multiply(const Matmul& job) {
  constexpr std::size_t panel_columns = 32;
  using Row = std::array<float, panel_columns>;
  std::vector<Row> panel(job.depth);
  for (std::size_t first = 0; first < job.columns; first += panel_columns) {
    const std::size_t columns = std::min(panel_columns, job.columns - first);
    for (std::size_t k = 0; k < job.depth; ++k) {
      for (std::size_t j = 0; j < columns; ++j)
        panel[k][j] = element<Operand>(job.weight,
                                       job.transposed ? ((first + j) * job.depth) + k : (k * job.columns) + first + j);
    }
    for (std::size_t i = 0; i < job.batch * job.rows; ++i) {
      const std::size_t input = ((i / job.rows * job.input_pitch) + (i % job.rows)) * job.depth;
      const std::size_t row = (i / job.rows * job.output_pitch) + (i % job.rows);
      Row sums{};
      for (std::size_t k = 0; k < job.depth; ++k) {
        const float factor = element<Operand>(job.input, input + k);
        for (std::size_t j = 0; j < panel_columns; ++j) sums[j] += factor * panel[k][j];
      }
      const auto [of_rows, of_columns, per_row] = job.scales;
      for (std::size_t j = 0; j < columns; ++j) {
        if (of_rows != nullptr) sums[j] *= of_rows[per_row ? row : 0] * of_columns[per_row ? first + j : 0];
        set_element<T>(job.output, (row * job.columns) + first + j, sums[j]);
      }
    }
  }
}

}  // namespace

void multiply_on_cpu(const Matmul& matmul) {
  visit_basic(matmul.type, [&]<class T>() {
    if constexpr (is_model_type(data_type_of<T>))
      matmul.operand_type() == matmul.type ? multiply<T, T>(matmul) : multiply<Float8E4M3, T>(matmul);
  });
}

}  // namespace peerheap::exec
