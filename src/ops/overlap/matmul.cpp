#include "peerheap/matmul.hpp"

#include "ops/exchange/exchange.hpp"
#include "ops/overlap/fused_matmul.hpp"
#include "ops/reduce_scatter/reduce_scatter.hpp"

namespace peerheap {
namespace {

using exec::Schedule;
using ops::Box;
using ops::Checked;
using ops::CollectiveCall;
using ops::FusedMatmul;
using ops::Mark;

struct CheckedProduct {
  const MatmulProduct& product;
  ops::CheckedWeight weight;
  Checked output;
};

std::vector<CheckedProduct> check_products(const CollectiveCall& call, const FusedMatmul& fused,
                                           std::span<const MatmulProduct> products, const MatmulShape& shape,
                                           const Checked& shard, const Checked& gathered) {
  std::vector<CheckedProduct> all;
  all.reserve(products.size());
  for (const MatmulProduct& product : products) {
    all.push_back(
        {product, fused.check_weight("a weight", product),
         fused.check_result("an output", product.output, {shape.batch, shape.rows, product.columns}, product)});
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
  const DataType type = as_numbers(shard).type();
  FusedMatmul fused(call, type, options.input_scale, type, shape, shape.depth, options.chunk_rows);
  const ops::Sharding& sharding = fused.sharding;
  const std::size_t self = call.self();
  const Checked in = fused.check_operand("shard", shard, {shape.batch, sharding.rows(self), shape.depth});
  const Checked whole = fused.check_operand("gathered", gathered, {shape.batch, shape.rows, shape.depth});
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
  const DataType type = product.output.type();
  FusedMatmul fused(call, as_numbers(input).type(), options.input_scale, type, shape, product.columns,
                    options.chunk_rows);
  call.check_reduction(type, options.op);
  const ops::Sharding& sharding = fused.sharding;
  const Checked in = fused.check_operand("input", input, {shape.batch, shape.rows, shape.depth});
  const ops::CheckedWeight weight = fused.check_weight("weight", product);
  const Checked whole = fused.check_result("partial", partial, {shape.batch, shape.rows, product.columns}, product);
  const Checked out =
      fused.check_result("output", product.output, {shape.batch, sharding.rows(call.self()), product.columns}, product);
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
