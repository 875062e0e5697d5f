#include "collectives.hpp"

#include <map>
#include <numeric>

#include "batch.hpp"

namespace peerheap_torch {
namespace {

// Packing and unpacking cost about as much as this many calls, and for larger tensors more than a call each.
constexpr std::size_t fewest_to_pack = 6;
constexpr std::size_t largest_to_pack = 256 << 10;

/// Whether the shard lies in the whole, but not in this rank's place.
bool is_misplaced(const Transport& transport, const Tensor& shard, const Tensor& whole) {
  const std::size_t place = static_cast<std::size_t>(transport.rank) * shard.nbytes();
  return overlap(shard, whole) && address_of(shard) != address_of(whole) + place;
}

std::vector<std::int64_t> counts_of(const Tensors& parts, std::int64_t scale = 1) {
  std::vector<std::int64_t> counts;
  for (const Tensor& part : parts) counts.push_back(part.numel() * scale);
  return counts;
}

Transport::Counts unless_even(const std::vector<std::int64_t>& counts) {
  return std::ranges::equal(counts, std::vector(counts.size(), counts.front())) ? Transport::Counts() : counts;
}

Tensor concatenate(const Tensors& parts) {
  Tensors flats;
  for (const Tensor& part : parts) flats.push_back(flat(plain(part)));
  return at::cat(flats);
}

/// The reverse of `concatenate`.
void distribute(const Tensors& parts, const Tensor& whole) {
  Tensors values = whole.split_with_sizes(counts_of(parts));
  for (std::size_t index = 0; index < parts.size(); ++index) values[index] = values[index].view(parts[index].sizes());
  const auto is_usual = [](const Tensor& x) { return is_plain(x) && dtype_of(x.scalar_type()) != PEERHEAP_BYTE; };
  if (std::ranges::all_of(parts, is_usual)) return at::_foreach_copy_(parts, values);
  for (std::size_t index = 0; index < parts.size(); ++index) parts[index].copy_(values[index]);
}

void add_for_each_rank(std::vector<Message>& messages, bool sends, const Tensors& parts) {
  for (int peer = 0; const Tensor& part : parts) messages.push_back({sends, part, peer++, collective_tag});
}

/// Empty messages go too, so that a size that differs is an error.
void send_and_receive(Transport& transport, const std::vector<Message>& messages) {
  const Batch batch(transport, messages, Batch::From::collective);
  batch.request().wait();
  batch.unpack();
}

/// Every rank's `x`, one after another along its first axis, whose length is that rank's entry in `rows`.
Tensor gather_rows(Transport& transport, const Tensor& x, std::vector<std::int64_t> rows) {
  std::vector<std::int64_t> shape = x.sizes().vec();
  shape.front() = std::reduce(rows.begin(), rows.end());
  const Tensor whole = at::empty(shape, x.options());
  for (std::int64_t& count : rows) count *= c10::multiply_integers(x.sizes().slice(1));
  transport.all_gather(plain(x), whole, unless_even(rows));
  return whole;
}

}  // namespace

void all_reduce(Transport& transport, const Tensor& x, const Reduction& how) {
  const Tensor values = plain(x);
  how.run(transport, values, values, [&](const auto&... arguments) { transport.all_reduce(arguments...); });
  store(x, values);
}

void all_reduce(Transport& transport, const Tensors& xs, const std::vector<Reduction>& how) {
  std::map<at::ScalarType, std::vector<std::size_t>> small;
  for (std::size_t index = 0; index < xs.size(); ++index) {
    if (xs[index].nbytes() > largest_to_pack) {
      all_reduce(transport, xs[index], how[index]);
    } else {
      small[xs[index].scalar_type()].push_back(index);
    }
  }
  for (const auto& [dtype, indices] : small) {
    Tensors parts;
    for (const std::size_t index : indices) parts.push_back(xs[index]);
    if (parts.size() < fewest_to_pack) {
      for (const Tensor& part : parts) all_reduce(transport, part, how[indices.front()]);
      continue;
    }
    const Tensor whole = concatenate(parts);
    all_reduce(transport, whole, how[indices.front()]);
    distribute(parts, whole);
  }
}

void all_reduce_sparse(Transport& transport, const Tensor& x) {
  const Tensor own = x.coalesce();
  const auto layout = static_cast<std::int64_t>(c10::get_hash(x.sizes().vec(), x.sparse_dim()));
  const Tensor mine = at::tensor({own._nnz(), layout}, at::kLong).to(x.device());
  const Tensor gathered = at::empty({transport.size, 2}, mine.options());
  transport.all_gather(mine, gathered, {});
  transport.synchronize();
  const Tensor theirs = gathered.cpu();
  const auto table = theirs.accessor<std::int64_t, 2>();
  std::vector<std::int64_t> rows;
  for (int peer = 0; peer < transport.size; ++peer) {
    rows.push_back(table[peer][0]);
    if (table[peer][1] == layout) continue;
    Error error = make_error(PEERHEAP_MISMATCH, "all_reduce", "rank ", transport.rank, "'s sparse tensor has shape ",
                             x.sizes(), " with ", x.sparse_dim(), " sparse axes, and rank ", peer, "'s differs");
    error.rank = peer;
    throw error;  // NOLINT(misc-throw-by-value-catch-by-reference)
  }
  const Tensor indices = gather_rows(transport, own._indices().t(), rows).t();
  const Tensor values = gather_rows(transport, own._values(), rows);
  transport.synchronize();  // after a failure the indices could be anything
  x.copy_(at::_sparse_coo_tensor_unsafe(indices, values, x.sizes(), x.options()).coalesce());
}

void reduce(Transport& transport, const Tensor& x, const Reduction& how, int root) {
  const Tensor values = plain(x);
  how.run(transport, values, values, [&](const auto&... arguments) { transport.reduce(arguments..., root); });
  if (transport.rank == root) store(x, values);
}

void broadcast(Transport& transport, const Tensor& x, int root) {
  // The root's tensor may be one that cannot be written, such as an expanded one.
  if (transport.rank == root) return transport.broadcast(plain(x), root);
  const Tensor values = destination_for(x);
  transport.broadcast(values, root);
  store(x, values);
}

void all_gather(Transport& transport, const Tensor& out, const Tensor& x) {
  const Tensor whole = destination_for(out);
  const Tensor shard = plain(x);
  transport.all_gather(is_misplaced(transport, shard, whole) ? shard.clone() : shard, whole, {});
  store(out, whole);
}

void all_gather(Transport& transport, const Tensors& outs, const Tensor& x) {
  distribute(outs, gather_rows(transport, flat(plain(x)), counts_of(outs)));
}

void reduce_scatter(Transport& transport, const Tensor& out, const Tensor& x, const Reduction& how) {
  const Tensor whole = plain(x);
  Tensor shard = destination_for(out);
  if (is_misplaced(transport, shard, whole)) shard = at::empty_like(shard);
  how.run(transport, whole, shard, [&](const auto&... arguments) { transport.reduce_scatter(arguments..., {}); });
  store(out, shard);
}

void reduce_scatter(Transport& transport, const Tensor& out, const Tensors& parts, const Reduction& how) {
  const Tensor shard = destination_for(out);
  const auto counts = counts_of(parts, how.values_per_element());
  how.run(transport, concatenate(parts), shard,
          [&](const auto&... arguments) { transport.reduce_scatter(arguments..., unless_even(counts)); });
  store(out, shard);
}

void gather(Transport& transport, const Tensors& outs, const Tensor& x, int root) {
  std::vector<Message> messages{{true, x, root, collective_tag}};
  add_for_each_rank(messages, /*sends=*/false, outs);
  send_and_receive(transport, messages);
}

void gather(Transport& transport, const Tensor& out, const Tensor& x, int root) {
  if (transport.rank != root) return gather(transport, Tensors(), x, root);
  const Tensor whole = destination_for(out);
  gather(transport, whole.view({transport.size, x.numel()}).unbind(), x, root);
  store(out, whole);
}

void scatter(Transport& transport, const Tensor& out, const Tensors& parts, int root) {
  std::vector<Message> messages{{false, out, root, collective_tag}};
  add_for_each_rank(messages, /*sends=*/true, parts);
  send_and_receive(transport, messages);
}

void all_to_all(Transport& transport, const Tensors& outs, const Tensors& parts) {
  std::vector<Message> messages;
  add_for_each_rank(messages, /*sends=*/true, parts);
  add_for_each_rank(messages, /*sends=*/false, outs);
  send_and_receive(transport, messages);
}

void all_to_all(Transport& transport, const Tensor& out, const Tensor& x, const std::vector<std::int64_t>& out_splits,
                const std::vector<std::int64_t>& splits) {
  const Tensor received = destination_for(out);
  const Tensor sent = plain(x);
  // No rank can tell whether the others' splits are even, so all must give theirs, or none.
  if (out_splits.empty() && splits.empty()) {
    transport.all_to_all(overlap(sent, received) ? sent.clone() : sent, received);
  } else {
    const auto parts = [&](const Tensor& whole, const std::vector<std::int64_t>& rows) {
      const Tensor it = at::atleast_1d(whole);
      return rows.empty() ? it.tensor_split(transport.size) : it.split_with_sizes(rows);
    };
    all_to_all(transport, parts(received, out_splits), parts(sent, splits));
  }
  store(out, received);
}

}  // namespace peerheap_torch
