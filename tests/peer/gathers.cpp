#include "peer/gathers.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "expect.hpp"

namespace peerheap::test {
namespace {

using support::Bytes;

/// A matrix, and what it and the gaps between its rows should hold.
struct Mirrored {
  MatrixRef matrix;
  Bytes expected;

  Mirrored(const Program& program, int device, DataType type, std::size_t rows, std::size_t columns,
           std::size_t padding, std::uint64_t seed)
      : matrix{nullptr, device, type, rows, columns, columns + padding},
        expected(support::Sample::alone(type, (rows * matrix.pitch) + 1, seed).input) {
    matrix.data = program.allocate(device, expected.size());
    program.write(device, static_cast<std::byte*>(matrix.data), expected);
  }

  [[nodiscard]] Bytes dense() const {
    Bytes all;
    const std::size_t size = size_of(matrix.type);
    for (std::size_t row = 0; row < matrix.rows; ++row) {
      const auto values = std::span(expected).subspan(row * matrix.pitch * size, matrix.columns * size);
      all.insert(all.end(), values.begin(), values.end());
    }
    return all;
  }

  void expect_at(std::size_t first_row, std::size_t first_column, std::size_t columns, const Bytes& values) {
    const std::size_t size = size_of(matrix.type);
    for (std::size_t row = 0; row * columns * size < values.size(); ++row)
      std::copy_n(&values[row * columns * size], columns * size,
                  &expected[(((first_row + row) * matrix.pitch) + first_column) * size]);
  }

  [[nodiscard]] bool is_right(const Program& program) const {
    return program.read(matrix.device, static_cast<const std::byte*>(matrix.data), expected.size()) == expected;
  }
};

}  // namespace

void check_gathers(const Program& program, const GatherCase& c) {
  SCOPED_TRACE(
      text(c.sources.size(), " of [", c.rows, ", ", c.columns, "] ", to_string(c.type), " to device ", c.target));
  const std::size_t count = c.sources.size();
  std::uint64_t seed = 0;
  // Each call has inputs of its own, which are overwritten as soon as it has returned, as an allocator might do.
  const auto with_inputs = [&](const char* name, const auto& call) {
    std::vector<Mirrored> inputs;
    std::vector<ConstMatrixRef> refs;
    std::vector<Bytes> values;
    for (const int source : c.sources) {
      const Mirrored& input =
          inputs.emplace_back(program, source, c.type, c.rows, c.columns, inputs.size() % 2 * c.padding, ++seed);
      refs.push_back({input.matrix.data, source, c.type, c.rows, c.columns, input.matrix.pitch});
      values.push_back(input.dense());
    }
    const std::vector<Mirrored> outputs = call(refs, values);
    for (std::size_t i = 1; i < count; i += 2)
      program.write(c.sources[i], static_cast<std::byte*>(inputs[i].matrix.data), Bytes(inputs[i].expected.size()));
    for (const Mirrored& output : outputs) EXPECT_TRUE(output.is_right(program)) << name;
    for (std::size_t i = 0; i < count; i += 2) {
      EXPECT_TRUE(inputs[i].is_right(program)) << name << " changed input " << i;
      program.write(c.sources[i], static_cast<std::byte*>(inputs[i].matrix.data), Bytes(inputs[i].expected.size()));
    }
  };
  const auto output = [&](std::size_t rows, std::size_t columns, std::size_t padding) {
    return Mirrored(program, c.target, c.type, rows, columns, padding, ++seed);
  };

  for (const int axis : {0, 1}) {
    with_inputs("merge", [&](const auto& inputs, const auto& values) {
      Mirrored whole = axis == 0 ? output(count * c.rows, c.columns, 0) : output(c.rows, count * c.columns, c.padding);
      merge_pooled_embeddings(inputs, axis == 0 ? c.columns : c.rows, whole.matrix, axis, program.streams);
      for (std::size_t i = 0; i < count; ++i)
        whole.expect_at(axis == 0 ? i * c.rows : 0, axis == 0 ? 0 : i * c.columns, c.columns, values[i]);
      return std::vector{whole};
    });
  }
  with_inputs("all_to_one_device", [&](const auto& inputs, const auto& values) {
    std::vector<Mirrored> outputs;
    std::vector<MatrixRef> refs;
    for (const Bytes& each : values) {
      outputs.emplace_back(output(c.rows, c.columns, 0)).expect_at(0, 0, c.columns, each);
      refs.push_back(outputs.back().matrix);
    }
    all_to_one_device(inputs, refs, program.streams);
    return outputs;
  });
  if (c.type == DataType::byte) return;
  with_inputs("sum", [&](const auto& inputs, const auto& values) {
    Mirrored sum = output(c.rows, c.columns, c.padding);
    sum_reduce_to_one(inputs, sum.matrix, program.streams);
    sum.expect_at(0, 0, c.columns, support::reduce_in_order(c.type, ReduceOp::sum, values));
    return std::vector{sum};
  });
}

}  // namespace peerheap::test
