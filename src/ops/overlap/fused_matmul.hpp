#pragma once

#include <climits>

#include "ops/overlap/copy_pipeline.hpp"
#include "peerheap/matmul.hpp"

namespace peerheap::ops {

struct CheckedWeight : Checked {
  exec::Matmul::Scales scales;
};

/// What the two fused operations share: their checks, how they are cut up, and their matmuls.
class FusedMatmul {
 public:
  /// `type` and `width` are those of the array that is gathered or scattered.
  FusedMatmul(CollectiveCall& call, DataType operands, const ConstArrayRef& input_scale, DataType type,
              const MatmulShape& shape, std::size_t width, std::size_t chunk_rows)
      : call_(call), operands_(operands), input_scale_(input_scale), type_(type), shape_(shape) {
    if (!is_scaled()) call.check_model_type(operands);
    call.description.element = element_of(type);
    call.description.count = elements({shape.batch, shape.rows, width}) & runtime::Call::count_mask;
    sharding = {shape.batch, width * size_of(type), call.share_out("the shards' rows", shape.shard_rows, shape.rows)};
    for (const std::size_t value : {shape.batch, width, chunk_rows}) call.also_agree_on(value);

    const Box whole = sharding.whole();
    const tuning::LinkCosts& link = tuning::costs_of(call.context().topology().link);
    // The matmul before a scatter is usually the narrower of a layer's two, and so needs more rows to fill a GPU.
    const std::size_t least_rows =
        link.matmul_rows / (call.description.operation == Operation::all_gather_matmul ? 4 : 2);
    const bool pays = call.ranks() > 1 && least_rows != 0 && whole.slabs * whole.length >= least_rows;
    overlaps = (chunk_rows != 0 || pays) && !call.spans_machines();
    bands = overlaps ? whole.cut(chunk_rows != 0 ? chunk_rows : link.matmul_rows, tile_rows) : std::vector{whole};
  }

  [[nodiscard]] bool is_scaled() const { return operands_ == DataType::float8_e4m3fn; }

  [[nodiscard]] Checked check_operand(const char* name, const ConstArrayRef& array,
                                      std::initializer_list<std::size_t> lengths) const {
    return check(name, as_numbers(array), lengths, operands_);
  }

  [[nodiscard]] Checked check_result(const char* name, const ConstArrayRef& array,
                                     std::initializer_list<std::size_t> lengths, const MatmulProduct& product) const {
    call_.check_model_type(result_type(product));
    return check(name, array, lengths, result_type(product));
  }

  [[nodiscard]] CheckedWeight check_weight(const char* name, const MatmulProduct& product) const {
    if (product.layout > WeightLayout::columns_by_depth) call_.refuse("layout is not one of WeightLayout");
    const Checked weight = check_operand(name, product.weight, {shape_.depth, product.columns});
    if (is_scaled()) return {weight, check_scales(product)};
    if (input_scale_.count() != 0 || product.weight_scale.count() != 0)
      call_.refuse("only float8_e4m3fn operands have scales");
    return {weight, {}};
  }

  /// Some rows of a [batch, rows, ...] array.
  struct Rows {
    std::byte* array;
    std::size_t first;
    std::size_t pitch;
  };

  [[nodiscard]] Rows in_whole(const Checked& array, std::size_t rank) const {
    return {array.data, sharding.starts[rank], sharding.all_rows()};
  }

  Mark multiply(const MatmulProduct& product, const CheckedWeight& weight, Rows input, Rows output, const Box& rows,
                Mark after) {
    if (rows.empty() || product.columns == 0) return after;
    const auto first_row = [&](const Rows& side) { return (rows.slab * side.pitch) + side.first + rows.begin; };
    const DataType type = result_type(product);
    exec::Matmul::Scales scales = weight.scales;
    if (scales.per_row) scales.input += first_row(output);
    const bool batched = rows.slabs > 1;
    return schedule.add(
        exec::Matmul{type, input.array + (first_row(input) * shape_.depth * size_of(operands_)), weight.data,
                     output.array + (first_row(output) * product.columns * size_of(type)), rows.length, shape_.depth,
                     product.columns, product.layout == WeightLayout::columns_by_depth, rows.slabs,
                     batched ? input.pitch : 0, batched ? output.pitch : 0, multiprocessors(), scales},
        exec::StreamSlot::own, {after});
  }

  Mark multiply_all(const MatmulProduct& product, const CheckedWeight& weight, const Checked& input,
                    const Checked& output, Mark after) {
    return multiply(product, weight, {input.data, 0, 0}, {output.data, 0, 0}, {0, 1, 0, shape_.batch * shape_.rows},
                    after);
  }

  /// Nothing is sent until the first band has been multiplied, so that should be short.
  void begin_short() {
    const Box first = bands.front();
    if (first.length <= tile_rows) return;
    bands.front() = {first.slab, first.slabs, first.begin + tile_rows, first.length - tile_rows};
    bands.insert(bands.begin(), first.within(first.begin + tile_rows));
  }

  /// The elements of each rank's shard, in one of the batch.
  [[nodiscard]] std::vector<std::size_t> counts() const {
    std::vector<std::size_t> all(call_.ranks());
    for (std::size_t rank = 0; rank < all.size(); ++rank)
      all[rank] = shape_.batch != 0 ? sharding.shard_pitch(rank) / size_of(type_) : 0;
    return all;
  }

  /// Whether the plain collective's kernel does the job: it starts sooner than copies do.
  [[nodiscard]] bool takes_kernel() const { return (!overlaps && shape_.batch == 1) || call_.spans_machines(); }

  /// Calls `collective(part, whole)` for each of the batch, as a part of the call.
  template <class Collective>
  void for_each_slab(const Checked& part, const Checked& whole, Collective collective) {
    call_.recording = &schedule;
    const std::size_t element = size_of(type_);
    const std::size_t pitch = sharding.shard_pitch(call_.self());
    const std::size_t agreed = call_.description.output;
    // Even an empty batch makes one call, in which the ranks compare theirs.
    for (std::size_t slab = 0; slab < std::max<std::size_t>(shape_.batch, 1); ++slab) {
      call_.description.output = agreed;
      const std::size_t present = shape_.batch != 0 ? 1 : 0;
      collective(
          ArrayRef(part.data + (slab * pitch), present * pitch / element, type_),
          ArrayRef(whole.data + (slab * sharding.whole_pitch()), present * sharding.whole_pitch() / element, type_));
    }
  }

  Sharding sharding{};
  bool overlaps = false;
  std::vector<Box> bands;
  exec::Schedule schedule;

 private:
  static constexpr std::size_t tile_rows = 128;

  [[nodiscard]] DataType result_type(const MatmulProduct& product) const {
    return is_scaled() ? product.output.type() : operands_;
  }

  [[nodiscard]] Checked check(const char* name, const ConstArrayRef& array, std::initializer_list<std::size_t> lengths,
                              DataType type) const {
    const Checked checked = call_.check_sized(name, array, elements(lengths), type);
    call_.check_aligned(name, checked.data, is_scaled() && checked.bytes > sizeof(float) ? 16 : size_of(type));
    return checked;
  }

  /// The CPU keeps to cuBLASLt's rules too, so that a program which runs there runs on a GPU.
  [[nodiscard]] exec::Matmul::Scales check_scales(const MatmulProduct& product) const {
    if (product.layout != WeightLayout::columns_by_depth)
      call_.refuse("an FP8 weight must be transposed, as that of torch.nn.Linear is");
    if (shape_.depth == 0 || shape_.depth % 16 != 0 || product.columns % 16 != 0)
      call_.refuse("the weight is ", shape_.depth, " by ", product.columns,
                   ", and in FP8 both must be multiples of 16");
    const bool per_row = product.weight_scale.count() != 1;
    const Checked rows = check("the input's scale", input_scale_,
                               {per_row ? shape_.batch : 1, per_row ? shape_.rows : 1}, DataType::float32);
    const Checked columns =
        check("a weight's scale", product.weight_scale, {per_row ? product.columns : 1}, DataType::float32);
    return {reinterpret_cast<const float*>(rows.data), reinterpret_cast<const float*>(columns.data), per_row};
  }

  [[nodiscard]] std::size_t elements(std::initializer_list<std::size_t> lengths) const {
    std::size_t count = 1;
    for (const std::size_t length : lengths) {
      if (length > INT_MAX || __builtin_mul_overflow(count, length, &count) || count > byte_limit)
        call_.refuse("the shape is too large");
    }
    return count;
  }

  /// A matmul that filled the GPU would hold up the barriers and copies, and a warp that waits would hold up a block of
  /// it.
  [[nodiscard]] int multiprocessors() const {
    const runtime::Topology& topology = call_.context().topology();
    return overlaps && topology.gpu ? std::max(topology.gpu->multiprocessors - exec::multiprocessors_for_copies, 0) : 0;
  }

  CollectiveCall& call_;
  DataType operands_;
  ConstArrayRef input_scale_;
  DataType type_;
  const MatmulShape& shape_;
};

}  // namespace peerheap::ops
