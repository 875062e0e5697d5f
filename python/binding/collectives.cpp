#include "ops/all_reduce/all_reduce.hpp"
#include "ops/exchange/exchange.hpp"
#include "ops/reduce_scatter/reduce_scatter.hpp"

#include "shards.hpp"

namespace peerheap::python {
namespace {

using namespace nb::literals;
using Kind = peerheap::Operation;
using Object = nb::handle;

/// In place without `out`. With a root, it is a `reduce`.
void reduce_over_ranks(const Operation& call, Object x, Object out, std::optional<int> root, Object op, Object order,
                       Object algorithm, Object max_blocks) {
  const AllReduceOptions options{.op = call.op(op),
                                 .order = call.choice<ReduceOrder>("order", order),
                                 .algorithm = call.algorithm(algorithm),
                                 .max_blocks = call.integer("max_blocks", max_blocks)};
  const bool receives = !root || std::cmp_equal(*root, call.self());
  const Array input = call.array("x", x, out.is_none() && receives ? Use::write : Use::read);
  input.check_reducible();
  const std::optional<Array> output = call.array_unless_none("out", out, Use::write);
  if (output) output->check_like(input);
  const ArrayRef from = input.elements();
  const ArrayRef to = output ? output->elements() : from;
  const std::uint32_t layout = input.geometry().layout_or_shape();
  root ? call.run_collective(Kind::reduce, input, layout, &ops::reduce, from, to, *root, options)
       : call.run_collective(Kind::all_reduce, input, layout, &ops::all_reduce, from, to, options);
}

void gather_shards(Rank& rank, Object x, Object out, Object sizes, Object algorithm, Object max_blocks, Stream stream) {
  const Operation call("all_gather", rank, stream);
  const Array input = call.array("x", x, Use::read);
  const Array output = call.array("out", out, Use::write);
  const Sharded sharded = Sharded::check(call, input, output, sizes);
  call.run_collective(
      Kind::all_gather, input, sharded.layout, &ops::all_gather, input.elements(), output.elements(),
      AllGatherOptions{sharded.counts, call.algorithm(algorithm), call.integer("max_blocks", max_blocks)});
}

void scatter_shards(Rank& rank, Object x, Object out, Object op, Object sizes, Object algorithm, Object max_blocks,
                    Stream stream) {
  const Operation call("reduce_scatter", rank, stream);
  const Array input = call.array("x", x, Use::read);
  input.check_reducible();
  const Array output = call.array("out", out, Use::write);
  const Sharded sharded = Sharded::check(call, output, input, sizes);
  call.run_collective(Kind::reduce_scatter, input, sharded.layout, &ops::reduce_scatter, input.elements(),
                      output.elements(),
                      ReduceScatterOptions{call.op(op), sharded.counts, call.algorithm(algorithm),
                                           call.integer("max_blocks", max_blocks)});
}

void copy_from_root(Rank& rank, Object x, Object root, Object algorithm, Object max_blocks, Stream stream) {
  const Operation call("broadcast", rank, stream);
  const int sender = call.integer("root", root);
  const Array data = call.array("x", x, std::cmp_equal(sender, call.self()) ? Use::read : Use::write);
  call.run_collective(Kind::broadcast, data, data.geometry().layout_or_shape(), &ops::broadcast, data.elements(),
                      sender, BroadcastOptions{call.algorithm(algorithm), call.integer("max_blocks", max_blocks)});
}

/// The elements of a row, of arrays that differ only in their number of rows.
std::size_t check_rows(const Operation& call, const Array& input, const Array& output) {
  dlpack::Tensor row = row_of(call, input);
  dlpack::Tensor of_out = row_of(call, output);
  row.strides = of_out.strides = nullptr;
  check_alike(call.name(), "a row of out", of_out, "one of x", row);
  if (input.geometry().layout() != 0 || output.geometry().layout() != 0)
    refuse(call.name(), "x and out must be row-major for a call with splits");
  return Geometry(row).count() * (item_bytes(row.dtype) / size_of(input.elements().type()));
}

void exchange_parts(Rank& rank, Object x, Object out, Object splits, Object received_splits, Object algorithm,
                    Object max_blocks, Stream stream) {
  const Operation call("all_to_all", rank, stream);
  const Array input = call.array("x", x, Use::read);
  const Array output = call.array("out", out, Use::write);
  const std::optional<Array> sent = call.array_unless_none("splits", splits, Use::read);
  const std::optional<Array> received = call.array_unless_none("received_splits", received_splits, Use::write);
  AllToAllOptions options{.algorithm = call.algorithm(algorithm), .max_blocks = call.integer("max_blocks", max_blocks)};
  if (sent) {
    options.splits = {sent->elements(), received ? received->elements() : ArrayRef(), check_rows(call, input, output)};
    if (received) received->check_like(*sent);
  } else {
    if (received) refuse(call.name(), "received_splits needs splits");
    output.check_like(input);
    (void)row_of(call, input);
    if (const auto rows = static_cast<std::size_t>(input.tensor().shape[0]); rows % call.ranks() != 0)
      refuse(call.name(), "x has ", rows, " rows, which do not divide among ", call.ranks(), " ranks");
  }
  call.run_collective(Kind::all_to_all, input,
                      sent ? Geometry(row_of(call, input)).layout_or_shape() : input.geometry().layout_or_shape(),
                      &ops::all_to_all, input.elements(), output.elements(), options);
}

}  // namespace

void bind_collectives(RankClass& rank) {
  const auto x = "x"_a.none();
  const auto out = "out"_a.none();
  const auto op = "op"_a.none();
  const auto define = [&](const char* name, const auto& function, const auto&... arguments) {
    rank.def(name, function, x, arguments..., "algorithm"_a.none(), "max_blocks"_a.none(), "stream"_a.none());
  };
  define(
      "all_reduce",
      [](Rank& self, Object from, Object to, Object how, Object order, Object algorithm, Object max_blocks,
         Stream stream) {
        reduce_over_ranks({"all_reduce", self, stream}, from, to, std::nullopt, how, order, algorithm, max_blocks);
      },
      out, op, "order"_a.none());
  define(
      "reduce",
      [](Rank& self, Object from, Object to, Object root, Object how, Object order, Object algorithm, Object max_blocks,
         Stream stream) {
        const Operation call("reduce", self, stream);
        reduce_over_ranks(call, from, to, call.integer("root", root), how, order, algorithm, max_blocks);
      },
      out, "root"_a.none(), op, "order"_a.none());
  define("all_gather", &gather_shards, out, "sizes"_a.none());
  define("reduce_scatter", &scatter_shards, out, op, "sizes"_a.none());
  define("broadcast", &copy_from_root, "root"_a.none());
  define("all_to_all", &exchange_parts, out, "splits"_a.none(), "received_splits"_a.none());
}

}  // namespace peerheap::python
