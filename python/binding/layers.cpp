// The collectives that are fused with a model's arithmetic. Their arrays are row-major, but for a matmul's weights.
#include <nanobind/stl/vector.h>

#include <deque>
#include <numeric>

#include "peerheap/matmul.hpp"
#include "peerheap/rms_norm.hpp"
#include "shards.hpp"
#include "view.hpp"

namespace peerheap::python {
namespace {

using namespace nb::literals;
using Lengths = std::vector<std::int64_t>;
using Object = nb::handle;

Lengths shape_of(const Array& array) { return {array.geometry().shape().begin(), array.geometry().shape().end()}; }

/// The arrays of one call, which all have the dtype of the first. For a matmul's operands, that may be FP8.
class Operands {
 public:
  explicit Operands(const Operation& call, bool may_be_fp8 = false) : call_(call), may_be_fp8_(may_be_fp8) {}

  [[nodiscard]] bool are_fp8() const { return arrays_.front().elements().type() == DataType::float8_e4m3fn; }

  /// Of any shape. Without one, it gives an empty array.
  ConstArrayRef add_scale(const char* name, Object value) {
    if (value.is_none() && may_be_fp8_ && are_fp8()) refuse(call_.name(), "FP8 operands need ", name);
    if (value.is_none()) return {};
    const Array& array = arrays_.emplace_back(call_.array(name, value, Use::read));
    array.check_row_major();
    return array.elements();
  }

  const Array& in_any_order(const char* name, Object value, Use use) {
    const Array& array = arrays_.emplace_back(call_.array(name, value, use));
    const Array& first = arrays_.front();
    const DataType type = array.elements().type();
    if (array.tensor().dtype != first.tensor().dtype || !(is_model_type(type) || (may_be_fp8_ && are_fp8()))) {
      refuse(call_.name(), name, " has dtype ", name_of(array.tensor().dtype), ", and must have ",
             &array == &first ? model_type_names() : name_of(first.tensor().dtype));
    }
    return array;
  }

  const Array& add(const char* name, Object value, Use use, int least_axes) {
    const Array& array = in_any_order(name, value, use);
    if (array.tensor().ndim < least_axes)
      refuse(call_.name(), name, " has shape ", tuple_text(array.geometry().shape()), ", and needs at least ",
             least_axes, " axes");
    array.check_row_major();
    return array;
  }

  ArrayRef add(const char* name, Object value, Use use, const Lengths& shape) {
    const Array& array = add(name, value, use, 0);
    array.check_shape(shape);
    return array.elements();
  }

  /// `shape` is that of the output, but for its last axis. The output of FP8 operands goes among `results`.
  MatmulProduct add_product(Object weight, Object scale, Object out, Lengths shape, Operands& results) {
    const Array& matrix = in_any_order("weight", weight, Use::read);
    if (matrix.tensor().ndim != 2 || matrix.tensor().shape[0] != shape.back()) {
      refuse(call_.name(), "weight has shape ", tuple_text(matrix.geometry().shape()), ", and must have (",
             shape.back(), ", columns)");
    }
    shape.back() = matrix.tensor().shape[1];
    return {matrix.elements(), (are_fp8() ? results : *this).add("out", out, Use::write, shape),
            static_cast<std::size_t>(shape.back()),
            matrix.geometry().layout() == 0 ? WeightLayout::depth_by_columns : WeightLayout::columns_by_depth,
            add_scale("a weight's scale", scale)};
  }

 private:
  const Operation& call_;
  bool may_be_fp8_;
  std::deque<Array> arrays_;
};

/// An array that ranks share out along one of its axes.
class Split {
 public:
  Split(const Operation& call, const Array& whole, Object axis, Object sizes) : own_shape(shape_of(whole)) {
    const int axes = whole.tensor().ndim;
    const int given = call.integer("axis", axis);
    const int index = given < 0 ? given + axes : given;
    if (index < 0 || index >= axes - 1)
      refuse(call.name(), "axis is ", given, ", and must be one before the last of ", whole.name(), ", which has ",
             axes);
    const auto at = own_shape.begin() + index;
    const auto product = [](auto begin, auto end) {
      return std::accumulate(begin, end, std::size_t{1}, std::multiplies<std::size_t>());
    };
    const std::size_t inner = product(at + 1, own_shape.end() - 1);
    shard_rows_ = shard_lengths(call, sizes, static_cast<std::size_t>(*at));
    shape = {static_cast<std::size_t>(*at) * inner, static_cast<std::size_t>(own_shape.back()),
             product(own_shape.begin(), at), shard_rows_};
    *at = static_cast<std::int64_t>(shard_rows_[call.self()]);
    for (std::size_t& rows : shard_rows_) rows *= inner;
  }

  Lengths own_shape;
  MatmulShape shape;

 private:
  std::vector<std::size_t> shard_rows_;
};

void gather_and_multiply(Rank& rank, Object x, const std::vector<Object>& weights, const std::vector<Object>& outs,
                         Object gathered, Object axis, Object sizes, Object chunk_rows, Object x_scale,
                         const std::vector<Object>& weight_scales, Stream stream) {
  const Operation call("all_gather_matmul", rank, stream);
  if (weights.size() != outs.size())
    refuse(call.name(), "there are ", weights.size(), " weights and ", outs.size(), " outs");
  if (!weight_scales.empty() && weights.size() != weight_scales.size())
    refuse(call.name(), "there are ", weights.size(), " weights and ", weight_scales.size(), " weight_scales");
  Operands operands(call, /*may_be_fp8=*/true);
  Operands results(call);
  const Array& whole = operands.add("gathered", gathered, Use::write, 2);
  const Split split(call, whole, axis, sizes);
  const ArrayRef shard = operands.add("x", x, Use::read, split.own_shape);
  std::vector<MatmulProduct> products(weights.size());
  for (std::size_t i = 0; i < products.size(); ++i)
    products[i] = operands.add_product(weights[i], weight_scales.empty() ? Object(Py_None) : weight_scales[i], outs[i],
                                       shape_of(whole), results);
  const AllGatherMatmulOptions options{call.integer<std::size_t>("chunk_rows", chunk_rows),
                                       operands.add_scale("x_scale", x_scale)};
  call.run([&](Communicator& comm, ArrayRef all,
               StreamRef on) { all_gather_matmul(comm, shard, all, products, split.shape, on, options); },
           whole.elements());
}

void multiply_and_scatter(Rank& rank, Object x, Object weight, Object out, Object partial, Object op, Object axis,
                          Object sizes, Object chunk_rows, Object x_scale, Object weight_scale, Stream stream) {
  const Operation call("matmul_reduce_scatter", rank, stream);
  Operands operands(call, /*may_be_fp8=*/true);
  Operands results(call);
  const Array& input = operands.add("x", x, Use::read, 2);
  const Split split(call, input, axis, sizes);
  const MatmulProduct product = operands.add_product(weight, weight_scale, out, split.own_shape, results);
  Lengths shape = shape_of(input);
  shape.back() = static_cast<std::int64_t>(product.columns);
  const ArrayRef whole = (operands.are_fp8() ? results : operands).add("partial", partial, Use::write, shape);
  const MatmulReduceScatterOptions options{call.op(op), call.integer<std::size_t>("chunk_rows", chunk_rows),
                                           operands.add_scale("x_scale", x_scale)};
  call.run([&](Communicator& comm, ArrayRef left,
               StreamRef on) { matmul_reduce_scatter(comm, left, whole, product, split.shape, on, options); },
           input.elements());
}

void reduce_and_normalise(Rank& rank, Object x, Object residual, Object weight, Object eps, Object out,
                          Object residual_out, Object fp8_out, Object fp8_scale, Object algorithm, Object max_blocks,
                          Stream stream) {
  const Operation call("all_reduce_rms_norm", rank, stream);
  RmsNormOptions options{.algorithm = call.algorithm(algorithm), .max_blocks = call.integer("max_blocks", max_blocks)};
  double epsilon = 0;
  if (!nb::try_cast(eps, epsilon)) refuse_type(call.name(), "eps", eps, "a number");
  options.eps = static_cast<float>(epsilon);
  Operands operands(call);
  const Array& input = operands.add("x", x, out.is_none() ? Use::write : Use::read, 1);
  const Lengths shape = shape_of(input);
  const ArrayRef old = operands.add("residual", residual, residual_out.is_none() ? Use::write : Use::read, shape);
  RmsNormArrays arrays{input.elements(), old, operands.add("weight", weight, Use::read, Lengths{shape.back()}),
                       out.is_none() ? input.elements() : operands.add("out", out, Use::write, shape),
                       residual_out.is_none() ? old : operands.add("residual_out", residual_out, Use::write, shape)};
  if (fp8_out.is_none() != fp8_scale.is_none()) refuse(call.name(), "fp8_out and fp8_scale go together");
  Operands narrow(call, /*may_be_fp8=*/true);
  if (!fp8_out.is_none()) arrays.fp8_output = narrow.add("fp8_out", fp8_out, Use::write, shape);
  arrays.fp8_scale = operands.add_scale("fp8_scale", fp8_scale);
  call.run([&](Communicator& comm, StreamRef on) { all_reduce_rms_norm(comm, arrays, on, options); });
}

}  // namespace

void bind_layers(RankClass& rank) {
  rank.def("all_gather_matmul", &gather_and_multiply, "x"_a.none(), "weights"_a, "outs"_a, "gathered"_a.none(),
           "axis"_a.none(), "sizes"_a.none(), "chunk_rows"_a.none(), "x_scale"_a.none(), "weight_scales"_a,
           "stream"_a.none())
      .def("matmul_reduce_scatter", &multiply_and_scatter, "x"_a.none(), "weight"_a.none(), "out"_a.none(),
           "partial"_a.none(), "op"_a.none(), "axis"_a.none(), "sizes"_a.none(), "chunk_rows"_a.none(),
           "x_scale"_a.none(), "weight_scale"_a.none(), "stream"_a.none())
      .def("all_reduce_rms_norm", &reduce_and_normalise, "x"_a.none(), "residual"_a.none(), "weight"_a.none(),
           "eps"_a.none(), "out"_a.none(), "residual_out"_a.none(), "fp8_out"_a.none(), "fp8_scale"_a.none(),
           "algorithm"_a.none(), "max_blocks"_a.none(), "stream"_a.none());
}

}  // namespace peerheap::python
