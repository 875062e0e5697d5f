#include "peerheap/collectives.hpp"

#include "capi/call.hpp"
#include "peerheap/one_sided.hpp"

namespace peerheap::capi {
namespace {

template <class Options>
Options with(const peerheap_collective_options* given, Options options) {
  options.algorithm = enum_of<Algorithm>(or_default(given).algorithm);
  options.max_blocks = or_default(given).max_blocks;
  if constexpr (requires { options.order; }) options.order = enum_of<ReduceOrder>(or_default(given).order);
  return options;
}

std::size_t ranks_of(const Communicator& comm) { return static_cast<std::size_t>(comm.size()); }

// These two saturate, so that the operation refuses a size that overflows.
std::size_t for_all_ranks(const Communicator& comm, std::size_t count) {
  return count > SIZE_MAX / ranks_of(comm) ? SIZE_MAX : count * ranks_of(comm);
}

std::size_t total_of(std::span<const std::size_t> counts) {
  std::size_t total = 0;
  for (const std::size_t count : counts) total = count > SIZE_MAX - total ? SIZE_MAX : total + count;
  return total;
}

}  // namespace

extern "C" {

peerheap_status peerheap_barrier(peerheap_comm* comm, peerheap_stream stream) {
  const Call call(__func__);
  return call.run([&] { barrier(call.communicator(comm), stream_of(stream)); });
}

peerheap_status peerheap_all_reduce(peerheap_comm* comm, const void* input, void* output, size_t count,
                                    peerheap_dtype dtype, peerheap_reduce_op op, peerheap_stream stream,
                                    const peerheap_collective_options* options) {
  const Call call(__func__);
  return call.run([&] {
    all_reduce(call.communicator(comm), array_of(input, count, dtype), array_of(output, count, dtype),
               stream_of(stream), with(options, AllReduceOptions{.op = enum_of<ReduceOp>(op)}));
  });
}

peerheap_status peerheap_reduce(peerheap_comm* comm, const void* input, void* output, size_t count,
                                peerheap_dtype dtype, peerheap_reduce_op op, int root, peerheap_stream stream,
                                const peerheap_collective_options* options) {
  const Call call(__func__);
  return call.run([&] {
    reduce(call.communicator(comm), array_of(input, count, dtype), array_of(output, count, dtype), root,
           stream_of(stream), with(options, AllReduceOptions{.op = enum_of<ReduceOp>(op)}));
  });
}

peerheap_status peerheap_broadcast(peerheap_comm* comm, void* data, size_t count, peerheap_dtype dtype, int root,
                                   peerheap_stream stream, const peerheap_collective_options* options) {
  const Call call(__func__);
  return call.run([&] {
    broadcast(call.communicator(comm), array_of(data, count, dtype), root, stream_of(stream),
              with(options, BroadcastOptions{}));
  });
}

peerheap_status peerheap_broadcast_from(peerheap_comm* comm, const void* input, void* output, size_t count,
                                        peerheap_dtype dtype, int root, peerheap_stream stream,
                                        const peerheap_collective_options* options) {
  const Call call(__func__);
  return call.run([&] {
    broadcast(call.communicator(comm), array_of(output, count, dtype), root, stream_of(stream),
              with(options, BroadcastOptions{.source = array_of(input, count, dtype)}));
  });
}

peerheap_status peerheap_all_gather(peerheap_comm* comm, const void* input, void* output, size_t count,
                                    peerheap_dtype dtype, peerheap_stream stream,
                                    const peerheap_collective_options* options) {
  const Call call(__func__);
  return call.run([&] {
    Communicator& it = call.communicator(comm);
    all_gather(it, array_of(input, count, dtype), array_of(output, for_all_ranks(it, count), dtype), stream_of(stream),
               with(options, AllGatherOptions{}));
  });
}

peerheap_status peerheap_all_gather_v(peerheap_comm* comm, const void* input, void* output, const size_t* counts,
                                      peerheap_dtype dtype, peerheap_stream stream,
                                      const peerheap_collective_options* options) {
  const Call call(__func__);
  return call.run([&] {
    Communicator& it = call.communicator(comm);
    const auto shards = call.need(counts, ranks_of(it), "counts");
    all_gather(it, array_of(input, counts[it.rank()], dtype), array_of(output, total_of(shards), dtype),
               stream_of(stream), with(options, AllGatherOptions{.counts = shards}));
  });
}

peerheap_status peerheap_reduce_scatter(peerheap_comm* comm, const void* input, void* output, size_t count,
                                        peerheap_dtype dtype, peerheap_reduce_op op, peerheap_stream stream,
                                        const peerheap_collective_options* options) {
  const Call call(__func__);
  return call.run([&] {
    Communicator& it = call.communicator(comm);
    reduce_scatter(it, array_of(input, for_all_ranks(it, count), dtype), array_of(output, count, dtype),
                   stream_of(stream), with(options, ReduceScatterOptions{.op = enum_of<ReduceOp>(op)}));
  });
}

peerheap_status peerheap_reduce_scatter_v(peerheap_comm* comm, const void* input, void* output, const size_t* counts,
                                          peerheap_dtype dtype, peerheap_reduce_op op, peerheap_stream stream,
                                          const peerheap_collective_options* options) {
  const Call call(__func__);
  return call.run([&] {
    Communicator& it = call.communicator(comm);
    const auto shards = call.need(counts, ranks_of(it), "counts");
    reduce_scatter(it, array_of(input, total_of(shards), dtype), array_of(output, counts[it.rank()], dtype),
                   stream_of(stream),
                   with(options, ReduceScatterOptions{.op = enum_of<ReduceOp>(op), .counts = shards}));
  });
}

peerheap_status peerheap_all_to_all(peerheap_comm* comm, const void* input, void* output, size_t count,
                                    peerheap_dtype dtype, peerheap_stream stream,
                                    const peerheap_collective_options* options) {
  const Call call(__func__);
  return call.run([&] {
    Communicator& it = call.communicator(comm);
    const std::size_t total = for_all_ranks(it, count);
    all_to_all(it, array_of(input, total, dtype), array_of(output, total, dtype), stream_of(stream),
               with(options, AllToAllOptions{}));
  });
}

peerheap_status peerheap_all_to_all_with_splits(peerheap_comm* comm, const void* input, size_t input_count,
                                                void* output, size_t output_count, peerheap_dtype dtype,
                                                const peerheap_splits* splits, peerheap_stream stream,
                                                const peerheap_collective_options* options) {
  const Call call(__func__);
  return call.run([&] {
    Communicator& it = call.communicator(comm);
    const peerheap_splits& given = call.need(splits, "splits");
    Splits rows{.sent = {given.sent, ranks_of(it)}};
    if (given.received != nullptr) rows.received = {given.received, ranks_of(it)};
    if (given.row_elements != 0) rows.row_elements = given.row_elements;
    all_to_all(it, array_of(input, input_count, dtype), array_of(output, output_count, dtype), stream_of(stream),
               with(options, AllToAllOptions{.splits = rows}));
  });
}
}

}  // namespace peerheap::capi
