#include "support/random_op.hpp"

#include <cmath>
#include <numeric>

#include "base/algorithms.hpp"
#include "base/data_types.hpp"
#include "base/text.hpp"
#include "support/expert_reference.hpp"
#include "support/halo_reference.hpp"

namespace peerheap::support {
namespace {

using Enqueue = std::function<void(StreamRef)>;

template <class T>
Bytes bytes_of(const std::vector<T>& values) {
  const auto bytes = std::as_bytes(std::span(values));
  return {bytes.begin(), bytes.end()};
}

template <class T>
std::span<T> span_of(ArrayRef array) {
  return {static_cast<T*>(array.data()), array.count() * size_of(array.type()) / sizeof(T)};
}

/// Makes one call on one rank.
class Maker {
 public:
  Maker(const Op& move, Communicator& comm, Fixture& fixture, int lane)
      : op_(move), comm_(comm), fixture_(fixture), lane_(lane), rng_(move.seed) {}

  Enqueue make() {
    switch (op_.kind) {
      case Kind::all_reduce:
      case Kind::reduce: return reduction();
      case Kind::all_gather:
      case Kind::gather_with_progress: return gather();
      case Kind::reduce_scatter: return scatter();
      case Kind::all_to_all:
      case Kind::all_to_all_with_splits: return transpose();
      case Kind::broadcast: return from_root();
      case Kind::rms_norm: return norm();
      case Kind::gather_matmul:
      case Kind::matmul_scatter: return matmul();
      case Kind::halo: return halo();
      case Kind::experts: return experts();
      case Kind::put_and_get: return put_and_get();
      case Kind::stream_word: return stream_word();
      case Kind::messages: return messages();
      case Kind::requests: return requests();
      default: return [&comm = comm_](StreamRef stream) { barrier(comm, stream); };
    }
  }

 private:
  [[nodiscard]] Bytes values(int rank, std::size_t count) const {
    return random_values(type_, count, op_.seed + static_cast<unsigned>(rank));
  }

  [[nodiscard]] Bytes part(const Bytes& whole, std::size_t begin, std::size_t count) const {
    const auto range = std::span(whole).subspan(begin * size_of(type_), count * size_of(type_));
    return {range.begin(), range.end()};
  }

  template <class OfRank>
  [[nodiscard]] Bytes joined(OfRank of_rank) const {
    Bytes whole;
    for (int rank = 0; rank < size_; ++rank) std::ranges::copy(of_rank(rank), std::back_inserter(whole));
    return whole;
  }

  template <class OfRank>
  [[nodiscard]] Bytes reduced(ReduceOp op, OfRank of_rank) const {
    std::vector<Bytes> inputs(ranks_);
    for (int rank = 0; auto& input : inputs) input = of_rank(rank++);
    return reduce_like(comm_, type_, op, inputs);
  }

  ArrayRef input(const Bytes& given, bool symmetric = false) {
    return fixture_.lay(type_, symmetric, op_.shift, given, given, AfterFailure::the_same);
  }

  ArrayRef output(const Bytes& expected, bool symmetric = false, double tolerance = 0) {
    return change(Bytes(expected.size(), std::byte{0x5A}), expected, symmetric, tolerance);
  }

  ArrayRef change(const Bytes& given, const Bytes& expected, bool symmetric, double tolerance = 0) {
    return fixture_.lay(type_, symmetric, op_.shift, given, expected, if_failed_, tolerance);
  }

  /// An int32 or int64 array that tells of the call.
  template <class T>
  ArrayRef words(const std::vector<T>& given, const std::vector<T>& expected) {
    return fixture_.lay(data_type_of<T>, false, 0, bytes_of(given), bytes_of(expected), AfterFailure::anything);
  }

  [[nodiscard]] Algorithm algorithm_for(Operation operation, ReduceOrder order = ReduceOrder::by_rank) const {
    return accepts(operation, op_.algorithm, order) ? op_.algorithm : Algorithm::automatic;
  }

  Enqueue reduction() {
    const Bytes own = values(me_, count_);
    const Bytes total = reduced(op_.op, [&](int rank) { return values(rank, count_); });
    const bool receives = op_.kind == Kind::all_reduce || me_ == op_.root;
    const ArrayRef in = op_.in_place && receives ? change(own, total, op_.symmetric) : input(own, op_.symmetric);
    const ArrayRef out = op_.in_place || !receives ? in : output(total, op_.symmetric);
    const ReduceOrder order = is_floating(type_) && op_.op == ReduceOp::sum ? ReduceOrder::by_rank : ReduceOrder::any;
    const AllReduceOptions options{op_.op, order, algorithm_for(Operation::all_reduce, order)};
    return [&comm = comm_, in, out, options, move = op_](StreamRef stream) {
      move.kind == Kind::reduce ? reduce(comm, in, out, move.root, stream, options)
                                : all_reduce(comm, in, out, stream, options);
    };
  }

  Enqueue gather() {
    const bool tells = op_.kind == Kind::gather_with_progress;
    const ArrayRef in = input(values(me_, count_), tells && op_.symmetric);
    const ArrayRef out = output(joined([&](int rank) { return values(rank, count_); }), !tells && op_.symmetric);
    if (!tells) {
      return [&comm = comm_, in, out, algorithm = algorithm_for(Operation::all_gather)](StreamRef stream) {
        all_gather(comm, in, out, stream, {.algorithm = algorithm});
      };
    }
    const std::size_t chunk = (count_ / 3) + 1;
    const std::size_t chunks = ranks_ * ((count_ + chunk - 1) / chunk);
    const auto progress = span_of<std::uint32_t>(words(std::vector(chunks, 7), std::vector(chunks, 1)));
    return [&comm = comm_, in, out, progress, chunk](StreamRef stream) {
      all_gather_with_progress(comm, in, out, progress, stream, {chunk}).wait(stream);
    };
  }

  [[nodiscard]] Bytes shard_from(int rank) const {
    return part(values(rank, ranks_ * count_), place_ * count_, count_);
  }

  Enqueue scatter() {
    const ArrayRef in = input(values(me_, ranks_ * count_), op_.symmetric);
    const ArrayRef out = output(reduced(op_.op, [&](int rank) { return shard_from(rank); }));
    return [&comm = comm_, in, out, op = op_.op, algorithm = algorithm_for(Operation::reduce_scatter)](
               StreamRef stream) { reduce_scatter(comm, in, out, stream, {.op = op, .algorithm = algorithm}); };
  }

  Enqueue transpose() {
    const ArrayRef in = input(values(me_, ranks_ * count_));
    AllToAllOptions options{.algorithm = algorithm_for(Operation::all_to_all)};
    Bytes expected = joined([&](int rank) { return shard_from(rank); });
    if (op_.kind == Kind::all_to_all_with_splits) {
      std::vector<std::int64_t> sent(ranks_);
      std::vector<std::int64_t> received;
      expected = joined([&](int rank) {
        std::size_t begin = 0;
        for (std::size_t to = 0; to < ranks_; ++to) {
          const auto rows = static_cast<std::int64_t>(rng_.below(count_ + 1));
          if (rank == me_) sent[to] = rows;
          if (to < place_) begin += static_cast<std::size_t>(rows);
          if (to == place_) received.push_back(rows);
        }
        return part(values(rank, ranks_ * count_), begin, static_cast<std::size_t>(received.back()));
      });
      expected.resize(ranks_ * count_ * size_of(type_), std::byte{0x5A});
      options = {.splits = Splits{words(sent, sent), words(sent, received)}};
    }
    return [&comm = comm_, in, out = output(expected, op_.symmetric), options](StreamRef stream) {
      all_to_all(comm, in, out, stream, options);
    };
  }

  Enqueue from_root() {
    const ArrayRef data = change(values(me_, count_), values(op_.root, count_), op_.symmetric);
    return [&comm = comm_, data, root = op_.root, algorithm = algorithm_for(Operation::broadcast)](StreamRef stream) {
      broadcast(comm, data, root, stream, {.algorithm = algorithm});
    };
  }

  Enqueue norm() {
    type_ = DataType::float32;
    const std::size_t width = 1 + (count_ % 3000);
    const std::size_t count = width * (1 + rng_.below(5U));
    const Bytes residual = values(size_, count);
    const Bytes weight = values(size_ + 1, width);
    const std::array terms{reduced(ReduceOp::sum, [&](int rank) { return values(rank, count); }), residual};
    const Bytes sum = reduce_in_order(type_, ReduceOp::sum, terms);
    std::vector<double> normed = to_doubles(type_, sum);
    const std::vector<double> scale = to_doubles(type_, weight);
    for (std::size_t begin = 0; begin < count; begin += width) {
      const auto row = std::span(normed).subspan(begin, width);
      const double mean = std::inner_product(row.begin(), row.end(), row.begin(), 0.0) / static_cast<double>(width);
      for (std::size_t i = 0; i < width; ++i) row[i] *= scale[i] / std::sqrt(mean + 1e-6);
    }
    const ArrayRef x = change(values(me_, count), from_doubles(type_, normed), op_.symmetric, 1e-3);
    const ArrayRef stream_of_sums = change(residual, sum, false);
    const RmsNormArrays arrays{x, stream_of_sums, input(weight), x, stream_of_sums};
    return [&comm = comm_, arrays, algorithm = algorithm_for(Operation::all_reduce)](StreamRef stream) {
      all_reduce_rms_norm(comm, arrays, stream, {.algorithm = algorithm});
    };
  }

  [[nodiscard]] Bytes product(const Bytes& left, const Bytes& right, std::size_t depth, std::size_t columns) const {
    const auto a = to_doubles(type_, left);
    const auto b = to_doubles(type_, right);
    std::vector<double> c(a.size() / depth * columns);
    for (std::size_t i = 0; i < c.size(); ++i) {
      for (std::size_t k = 0; k < depth; ++k) c[i] += a[(i / columns * depth) + k] * b[(k * columns) + (i % columns)];
    }
    return from_doubles(type_, c);
  }

  Enqueue matmul() {
    type_ = DataType::float32;
    constexpr double tolerance = 1e-2;
    const std::size_t rows = 1 + (count_ % std::clamp<std::size_t>(160 / ranks_, 1, 20));
    const std::size_t depth = 1 + rng_.below(24U);
    const std::size_t columns = 1 + rng_.below(24U);
    const std::size_t chunk = rng_.below(8U);
    const MatmulShape shape{ranks_ * rows, depth};
    const auto weight_of = [&](int rank) { return values(size_ + rank, depth * columns); };
    const ArrayRef weight = input(weight_of(me_));
    if (op_.kind == Kind::gather_matmul) {
      const Bytes whole = joined([&](int rank) { return values(rank, rows * depth); });
      const MatmulProduct result{weight, output(product(whole, weight_of(me_), depth, columns), false, tolerance),
                                 columns};
      return
          [&comm = comm_, in = input(values(me_, rows * depth)), gathered = output(whole, op_.symmetric), result, shape,
           chunk](StreamRef stream) { all_gather_matmul(comm, in, gathered, {result}, shape, stream, {chunk}); };
    }
    const auto partial_of = [&](int rank) {
      return product(values(rank, shape.rows * depth), weight_of(rank), depth, columns);
    };
    const Bytes shard = part(reduced(ReduceOp::sum, partial_of), place_ * rows * columns, rows * columns);
    const MatmulProduct result{weight, output(shard, false, tolerance), columns};
    if_failed_ = AfterFailure::anything;
    return [&comm = comm_, in = input(values(me_, shape.rows * depth)),
            partial = output(partial_of(me_), op_.symmetric, tolerance), result, shape, chunk](StreamRef stream) {
      matmul_reduce_scatter(comm, in, partial, result, shape, stream, {.chunk_rows = chunk});
    };
  }

  Enqueue halo() {
    const std::size_t length = 6 + (count_ % 200);
    const FieldLayout layout{type_, {9, length}, {length, 1}, size_of(type_)};
    const int down = rng_.among({1, size_, size_ % 2 == 0 ? 2 : 1});
    std::vector<HaloAxis> axes;
    for (const int ranks : {down, size_ / down})
      axes.push_back({ranks, 1 + rng_.below(2U), rng_.among({Boundary::keep, Boundary::zero, Boundary::periodic})});
    const HaloOptions options{.corners = rng_.one_in(2), .algorithm = algorithm_for(Operation::halo_exchange)};
    const HaloReference reference(std::vector(ranks_, layout), axes, options.corners);
    const bool reverse = rng_.one_in(3);
    if (reverse) if_failed_ = AfterFailure::nan_where_not_zero;  // the halos may not have been cleared
    const ArrayRef field =
        change(reference.random_field(me_, op_.seed),
               reverse ? reference.reversed(me_, op_.seed) : reference.exchanged(me_, op_.seed), op_.symmetric);
    return [plan = std::make_shared<Halo>(comm_, std::vector{layout}, axes, options), field, reverse,
            halves = op_.in_place](StreamRef stream) {
      if (reverse) return plan->reverse(field, stream);
      if (!halves) return plan->exchange(field, stream);
      plan->begin(field, stream);
      plan->end(field, stream);
    };
  }

  /// The experts return their rows as they are.
  Enqueue experts() {
    if (size_ > rank_limit) return [](StreamRef /*stream*/) {};
    type_ = is_model_type(type_) ? type_ : DataType::bfloat16;
    const ExpertOptions options{.num_experts = 1 + rng_.below(3 * size_),
                                .top_k = 1 + rng_.below(3),
                                .hidden = 1 + (count_ % (2400 / ranks_)),
                                .max_tokens = 5,
                                .type = type_};
    std::vector<ExpertReference::Ids> ids(ranks_);
    for (auto& of_rank : ids) {
      const std::size_t tokens = rng_.below(options.max_tokens + 1);
      of_rank = ExpertReference::any_ids(options, tokens, rng_.seed());
    }
    const ExpertReference reference(options, ids, op_.seed);
    const auto plan = std::make_shared<Experts>(comm_, options);

    // One array holds the ids, the weights and all that dispatch says of its rows.
    const std::size_t choices = reference.ids(me_).size();
    const auto local = static_cast<std::size_t>(plan->local_experts());
    Bytes numbers = bytes_of(reference.ids(me_));
    std::ranges::copy(bytes_of(reference.weights(me_)), std::back_inserter(numbers));
    numbers.resize(numbers.size() + (((2 * local) + plan->route_size()) * sizeof(std::int32_t)));
    const auto all =
        span_of<std::int32_t>(fixture_.lay(DataType::int32, false, 0, numbers, {}, AfterFailure::anything));
    const auto rest = all.subspan(2 * choices);
    const Routed routed{output(reference.dispatched(*plan, std::byte{0x5A}).tokens, op_.symmetric), rest.first(local),
                        rest.subspan(local, local), rest.subspan(2 * local)};
    const DispatchArrays there{input(reference.tokens(me_)), all.first(choices), routed};
    const CombineArrays back{routed.route, routed.tokens,
                             ConstArrayRef(all.data() + choices, choices, DataType::float32),
                             output(reference.combined(me_))};
    return [plan, there, back, halves = op_.in_place](StreamRef stream) {
      if (!halves) return plan->dispatch(there, stream), plan->combine(back, stream);
      plan->begin(there, stream);
      plan->end(there, stream);
      plan->begin(back, stream);
      plan->end(back, stream);
    };
  }

  /// Round the ring and back.
  Enqueue put_and_get() {
    if_failed_ = AfterFailure::anything;
    const Bytes own = values(me_, count_);
    return [&comm = comm_, in = input(own), inbox = output(values(previous_, count_), true), back = output(own),
            next = next_, previous = previous_, channel = lane_](StreamRef stream) {
      barrier(comm, stream);
      put_signal(comm, inbox, in, next, channel, stream);
      wait_signal(comm, previous, channel, stream);
      get(comm, back, inbox, next, stream);
      barrier(comm, stream);
    };
  }

  Enqueue stream_word() {
    // A stream writes its word even after a failure, so it lies where no other round has an array.
    const auto word = span_of<std::uint32_t>(fixture_.lay(DataType::int32, true, Fixture::array_limit / sizeof(int),
                                                          Bytes(sizeof(int)), bytes_of(std::vector{previous_ + 1}),
                                                          AfterFailure::anything));
    return [&comm = comm_, word, theirs = fixture_.on_peer(word.data(), next_), me = me_,
            previous = previous_](StreamRef stream) {
      barrier(comm, stream);
      stream_write_value32(comm, {theirs, 1}, 0, static_cast<std::uint32_t>(me + 1), stream);
      stream_wait_value32(comm, word, 0, 1, stream, {.writer = previous});
    };
  }

  /// Both ways round the ring, with sizes on both sides of `eager_limit`.
  Enqueue messages() {
    const auto send = [&](int peer, int way) {
      connect(comm_, peer);
      return Send{input(values(me_ + (way * size_), count_ * (way == 0 ? 1 : 4))), peer, (2 * lane_) + way};
    };
    const auto recv = [&](int peer, int way) {
      return Recv{output(values(peer + (way * size_), count_ * (way == 0 ? 1 : 4))), peer, (2 * lane_) + way};
    };
    std::vector<Message> all{send(next_, 0), recv(next_, 1), send(previous_, 1), recv(previous_, 0)};
    if (comm_.machines() > 1) std::swap(all[1], all[3]);  // NCCL matches by order
    return [&comm = comm_, all](StreamRef stream) { batch(comm, all, stream).wait(stream); };
  }

  /// Many tags round the ring, received in reverse and some from any source, with a barrier before their waits.
  Enqueue requests() {
    const auto parts = rng_.among<std::size_t>({2, 12, 45});
    const std::size_t each = 4 * count_ / parts;
    const auto piece = [&](ArrayRef whole, std::size_t index) {
      return ArrayRef(static_cast<std::byte*>(whole.data()) + (index * each * size_of(type_)), each, type_);
    };
    const auto tag = [&](std::size_t index) { return (1 << 30) + (100 * lane_) + static_cast<int>(index); };
    const ArrayRef in = input(values(me_, parts * each));
    if_failed_ = AfterFailure::anything;  // a call may throw before it has posted the rest
    const ArrayRef out = output(values(previous_, parts * each));
    std::vector<Message> all;
    for (std::size_t index = 0; index < parts; ++index) {
      const std::size_t last = parts - 1 - index;
      all.insert(all.end(), {Send{piece(in, index), next_, tag(index)},
                             Recv{piece(out, last), rng_.one_in(4) ? any_source : previous_, tag(last)}});
    }
    return [&comm = comm_, all](StreamRef stream) {
      std::vector<Request> posted;
      posted.reserve(all.size());
      for (const Message& message : all) posted.push_back(batch(comm, {message}, stream));
      barrier(comm, stream);
      for (const Request& request : posted) request.wait(stream);
    };
  }

  const Op& op_;
  Communicator& comm_;
  Fixture& fixture_;
  int lane_;
  Rng rng_;
  DataType type_ = op_.type;
  std::size_t count_ = op_.count;
  AfterFailure if_failed_ = AfterFailure::right_or_nan;
  int me_ = comm_.rank();
  int size_ = comm_.size();
  int next_ = (me_ + 1) % size_;
  int previous_ = (me_ + size_ - 1) % size_;
  std::size_t place_ = static_cast<std::size_t>(me_);
  std::size_t ranks_ = static_cast<std::size_t>(size_);
};

}  // namespace

Op Op::draw(Rng& rng, int ranks, Kind end) {
  return {static_cast<Kind>(rng.below(static_cast<int>(end))),
          rng.among(basic_types()),
          rng.below(rng.among<std::size_t>({3, 300, 3000, 25'000})),
          rng.among({ReduceOp::sum, ReduceOp::min, ReduceOp::max}),
          rng.among(values_of<Algorithm>()),
          rng.one_in(2),
          rng.one_in(2),
          rng.among<std::size_t>({0, 0, 1, 3}),
          rng.below(ranks),
          rng.seed()};
}

Op Op::twisted(Rng& rng) const {
  Op odd = *this;
  constexpr int compared = static_cast<int>(Kind::barrier) + 1;
  switch (rng.below(4)) {
    case 0: odd.kind = static_cast<Kind>((static_cast<int>(kind) + 1 + rng.below(compared - 1)) % compared); break;
    case 1: odd.type = type == DataType::float16 ? DataType::bfloat16 : DataType::float16; break;
    case 2: odd.count = count + 1; break;
    default: odd.count = count < 1000 ? 25'000 : 1;
  }
  return odd;
}

std::string Op::name() const {
  return text(kind_info(kind).name, " (", count, ' ', to_string(type), ", ", to_string(algorithm),
              symmetric ? ", symmetric" : "", in_place ? ", in place" : "", ')');
}

Enqueue Op::prepare(Communicator& comm, Fixture& fixture, int lane) const {
  fixture.begin(name());
  return Maker(*this, comm, fixture, lane).make();
}

}  // namespace peerheap::support
