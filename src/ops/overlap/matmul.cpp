#include "peerheap/matmul.hpp"

#include <climits>

#include "ops/exchange/exchange.hpp"
#include "ops/overlap/copy_pipeline.hpp"
#include "ops/reduce_scatter/reduce_scatter.hpp"

namespace peerheap {
namespace {

using exec::Schedule;
using ops::Box;
using ops::Checked;
using ops::CollectiveCall;
using ops::Mark;

/// What the two fused operations share: their checks, how they are cut up, and their matmuls.
class FusedMatmul {
 public:
  /// `width` is the number of elements in a row of the array that is gathered or scattered.
  FusedMatmul(CollectiveCall& call, DataType type, const MatmulShape& shape, std::size_t width, std::size_t chunk_rows)
      : call_(call), type_(type), shape_(shape) {
    call.check_model_type(type);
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

  [[nodiscard]] Checked check(const char* name, const ConstArrayRef& array,
                              std::initializer_list<std::size_t> lengths) const {
    const Checked checked = call_.check_sized(name, array, elements(lengths), type_);
    call_.check_aligned(name, checked.data, size_of(type_));
    return checked;
  }

  [[nodiscard]] Checked check_weight(const char* name, const MatmulProduct& product) const {
    if (product.layout > WeightLayout::columns_by_depth) call_.refuse("layout is not one of WeightLayout");
    return check(name, product.weight, {shape_.depth, product.columns});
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

  Mark multiply(const MatmulProduct& product, const Checked& weight, Rows input, Rows output, const Box& rows,
                Mark after) {
    if (rows.empty() || product.columns == 0) return after;
    const auto address = [&](const Rows& side, std::size_t width) {
      return side.array + (((rows.slab * side.pitch) + side.first + rows.begin) * width * size_of(type_));
    };
    const bool batched = rows.slabs > 1;
    return schedule.add(
        exec::Matmul{type_, address(input, shape_.depth), weight.data, address(output, product.columns), rows.length,
                     shape_.depth, product.columns, product.layout == WeightLayout::columns_by_depth, rows.slabs,
                     batched ? input.pitch : 0, batched ? output.pitch : 0, multiprocessors()},
        exec::StreamSlot::own, {after});
  }

  Mark multiply_all(const MatmulProduct& product, const Checked& weight, const Checked& input, const Checked& output,
                    Mark after) {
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

  ops::Sharding sharding{};
  bool overlaps = false;
  std::vector<Box> bands;
  Schedule schedule;

 private:
  static constexpr std::size_t tile_rows = 128;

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
  DataType type_;
  const MatmulShape& shape_;
};

struct CheckedProduct {
  const MatmulProduct& product;
  Checked weight;
  Checked output;
};

std::vector<CheckedProduct> check_products(const CollectiveCall& call, const FusedMatmul& fused,
                                           std::span<const MatmulProduct> products, const MatmulShape& shape,
                                           const Checked& shard, const Checked& gathered) {
  std::vector<CheckedProduct> all;
  all.reserve(products.size());
  for (const MatmulProduct& product : products) {
    all.push_back({product, fused.check_weight("a weight", product),
                   fused.check("an output", product.output, {shape.batch, shape.rows, product.columns})});
  }
  for (const CheckedProduct& one : all) {
    call.check_apart("a weight", one.weight, "gathered", gathered);
    call.check_apart("an output", one.output, "gathered", gathered);
    call.check_apart("an output", one.output, "shard", shard);
    for (const CheckedProduct& other : all) {
      call.check_apart("an output", one.output, "a weight", other.weight);
      if (&one != &other) call.check_apart("an output", one.output, "another", other.output);
    }
  }
  return all;
}

}  // namespace

void all_gather_matmul(Communicator& comm, ConstArrayRef shard, ArrayRef gathered,
                       std::span<const MatmulProduct> products, const MatmulShape& shape, StreamRef stream,
                       const AllGatherMatmulOptions& options) {
  CollectiveCall call(Operation::all_gather_matmul, comm, stream);
  FusedMatmul fused(call, shard.type(), shape, shape.depth, options.chunk_rows);
  const ops::Sharding& sharding = fused.sharding;
  const std::size_t self = call.self();
  const Checked in = fused.check("shard", shard, {shape.batch, sharding.rows(self), shape.depth});
  const Checked whole = fused.check("gathered", gathered, {shape.batch, shape.rows, shape.depth});
  shape.batch == 1 ? call.check_apart_or_at("shard", in, "gathered", whole, sharding.starts[self] * sharding.row_bytes)
                   : call.check_apart("shard", in, "gathered", whole);
  const std::vector<CheckedProduct> all = check_products(call, fused, products, shape, in, whole);
  call.description.input = whole.identity;

  if (fused.takes_kernel()) {
    fused.for_each_slab(in, whole, [&](const ArrayRef& part, const ArrayRef& slab) {
      ops::all_gather(call, part, slab, {.counts = fused.counts()});
    });
    // After a failure the gathered rows are NaN, and so are their products.
    for (const auto& [product, weight, output] : all)
      fused.multiply_all(product, weight, whole, output, Schedule::none);
    call.launch(std::move(fused.schedule));
    return;
  }

  const auto multiply = [&](std::size_t rank, const FusedMatmul::Rows& input, const Box& band, Mark after) {
    if (!fused.overlaps) return;
    for (const auto& [product, weight, output] : all)
      fused.multiply(product, weight, input, fused.in_whole(output, rank), band.within(sharding.rows(rank)), after);
  };
  for (const Box& band : fused.bands) multiply(self, {in.data, 0, sharding.rows(self)}, band, Schedule::none);
  ops::CopyEnginePipeline pipeline(call, fused.schedule);
  place_own_shard(pipeline, sharding, in.data, whole.data);
  const Mark closed = gather_by_copies(pipeline, sharding, {in.data, in.bytes}, whole.data, fused.bands,
                                       [&](std::size_t peer, std::size_t band, Mark mark) {
                                         multiply(peer, fused.in_whole(whole, peer), fused.bands[band], mark);
                                       });
  for (const auto& [product, weight, output] : all) {
    if (!fused.overlaps) fused.multiply_all(product, weight, whole, output, closed);
    pipeline.poison(output, exec::StreamSlot::own, closed);
  }
  pipeline.poison(whole, exec::StreamSlot::own, closed);
  call.launch(std::move(fused.schedule));
}

void matmul_reduce_scatter(Communicator& comm, ConstArrayRef input, ArrayRef partial, const MatmulProduct& product,
                           const MatmulShape& shape, StreamRef stream, const MatmulReduceScatterOptions& options) {
  CollectiveCall call(Operation::matmul_reduce_scatter, comm, stream);
  FusedMatmul fused(call, input.type(), shape, product.columns, options.chunk_rows);
  call.check_reduction(input.type(), options.op);
  const ops::Sharding& sharding = fused.sharding;
  const Checked in = fused.check("input", input, {shape.batch, shape.rows, shape.depth});
  const Checked weight = fused.check_weight("weight", product);
  const Checked whole = fused.check("partial", partial, {shape.batch, shape.rows, product.columns});
  const Checked out = fused.check("output", product.output, {shape.batch, sharding.rows(call.self()), product.columns});
  for (const auto& [name, written] : {std::pair("partial", whole), std::pair("output", out)}) {
    call.check_apart(name, written, "input", in);
    call.check_apart(name, written, "weight", weight);
  }
  call.check_apart("output", out, "partial", whole);
  call.description.op = options.op;
  call.description.input = whole.identity;

  const Mark made = fused.overlaps ? Schedule::none : fused.multiply_all(product, weight, in, whole, Schedule::none);
  if (fused.takes_kernel()) {
    fused.for_each_slab(out, whole, [&](const ArrayRef& part, const ArrayRef& slab) {
      ops::reduce_scatter(call, slab, part, {.op = options.op, .counts = fused.counts()});
    });
  } else {
    const auto produce = [&](std::size_t rank, const Box& band) {
      if (!fused.overlaps) return made;
      return fused.multiply(product, weight, fused.in_whole(in, rank), fused.in_whole(whole, rank),
                            band.within(sharding.rows(rank)), Schedule::none);
    };
    if (fused.overlaps && shape.batch == 1 && !fused.bands.empty() && call.context().workspace().in_host_memory) {
      if (options.chunk_rows == 0) fused.begin_short();
      reduce_scatter_by_kernels(call, fused.schedule, sharding, whole.data, out, fused.bands, produce);
    } else {
      ops::CopyEnginePipeline pipeline(call, fused.schedule);
      pipeline.poison(out, exec::StreamSlot::own,
                      reduce_scatter_by_copies(pipeline, sharding, whole.data, out.data, fused.bands, produce));
    }
  }
  call.launch(std::move(fused.schedule));
}

}  // namespace peerheap
