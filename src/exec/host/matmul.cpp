#include "exec/host/matmul.hpp"

#include <algorithm>
#include <array>
#include <vector>

#include "base/data_types.hpp"
#include "kernel/float16.hpp"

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
template <class T>
void multiply(const Matmul& job) {
  constexpr std::size_t panel_columns = 32;
  using Row = std::array<float, panel_columns>;
  std::vector<Row> panel(job.depth);
  for (std::size_t first = 0; first < job.columns; first += panel_columns) {
    const std::size_t columns = std::min(panel_columns, job.columns - first);
    for (std::size_t k = 0; k < job.depth; ++k) {
      for (std::size_t j = 0; j < columns; ++j)
        panel[k][j] =
            element<T>(job.weight, job.transposed ? ((first + j) * job.depth) + k : (k * job.columns) + first + j);
    }
    for (std::size_t i = 0; i < job.batch * job.rows; ++i) {
      const std::size_t input = ((i / job.rows * job.input_pitch) + (i % job.rows)) * job.depth;
      const std::size_t output = ((i / job.rows * job.output_pitch) + (i % job.rows)) * job.columns;
      Row sums{};
      for (std::size_t k = 0; k < job.depth; ++k) {
        const float factor = element<T>(job.input, input + k);
        for (std::size_t j = 0; j < panel_columns; ++j) sums[j] += factor * panel[k][j];
      }
      for (std::size_t j = 0; j < columns; ++j) set_element<T>(job.output, output + first + j, sums[j]);
    }
  }
}

}  // namespace

void multiply_on_cpu(const Matmul& matmul) {
  visit_basic(matmul.type, [&]<class T>() {
    if constexpr (is_model_type(data_type_of<T>)) multiply<T>(matmul);
  });
}

}  // namespace peerheap::exec
