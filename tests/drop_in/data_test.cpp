// Calls that move data, by NCCL's documents. NVIDIA's library must pass these too, so all values are exact in any
// order.
#include <algorithm>
#include <cmath>

#include "harness.hpp"

namespace peerheap::drop_in {
namespace {

std::vector<DataType> nccl_types() {
  std::vector<DataType> types = reducible_types();
  std::erase_if(types, [](DataType type) { return info_of(type).nccl_code < 0; });
  return types;
}

ncclDataType_t code_of(DataType type) { return static_cast<ncclDataType_t>(info_of(type).nccl_code); }

/// From 0 to 2, or from -1 if the type has a sign.
Values values_of_rank(int rank, std::size_t count, DataType type = DataType::float32) {
  const bool has_sign = to_string(type)[0] != 'u';
  Values values(count);
  for (std::size_t i = 0; i < count; ++i) {
    const std::size_t digit = ((i + (i / 251)) >> (2 * rank)) % 4;
    values[i] = has_sign ? static_cast<double>(digit) - 1 : static_cast<double>(digit % 3);
  }
  return values;
}

Values slice(const Values& values, int part, std::size_t count) {
  const auto first = values.begin() + static_cast<std::ptrdiff_t>(static_cast<std::size_t>(part) * count);
  return {first, first + static_cast<std::ptrdiff_t>(count)};
}

Values reduced(
    int ranks, std::size_t count, DataType type, ncclRedOp_t op,
    const std::function<double(int)>& factor = [](int) { return 1; }) {
  Values total;
  for (int rank = 0; rank < ranks; ++rank) {
    Values next = values_of_rank(rank, count, type);
    for (std::size_t i = 0; i < count; ++i) {
      const double b = next[i] * factor(rank);
      next[i] = rank == 0 ? b : total[i] + b;
      if (rank != 0 && op == ncclProd) next[i] = total[i] * b;
      if (rank != 0 && (op == ncclMax || op == ncclMin))
        next[i] = op == ncclMax ? std::max(total[i], b) : std::min(total[i], b);
    }
    total = next;
  }
  for (double& value : total) {
    if (op == ncclAvg) value = is_floating(type) ? value / ranks : std::trunc(value / ranks);
  }
  return total;
}

/// The three reductions of `shard` elements a rank, first apart and then in place.
void check_reductions(Rank& rank, DataType type, ncclRedOp_t op, std::size_t shard, const Values& expected) {
  const std::size_t count = expected.size();
  const Values mine = values_of_rank(rank.me, count, type);
  const Array in = rank.array(mine, type);
  const Array apart = rank.array(mine, type);
  for (const Array& out : {apart, in}) {
    const bool in_place = out.data == in.data;
    ok(ncclAllReduce(in.data, out.data, count, code_of(type), op, rank.comm, rank.stream));
    EXPECT_EQ(rank.read(out), expected);
    rank.write(out, mine);

    const bool is_root = rank.me == rank.size - 1;
    ok(ncclReduce(in.data, is_root ? out.data : nullptr, count, code_of(type), op, rank.size - 1, rank.comm,
                  rank.stream));
    EXPECT_EQ(rank.read(out), is_root ? expected : mine);
    rank.write(out, mine);

    const Array own{static_cast<std::byte*>(out.at(shard * static_cast<unsigned>(rank.me))), shard, type};
    ok(ncclReduceScatter(in.data, own.data, shard, code_of(type), op, rank.comm, rank.stream));
    EXPECT_EQ(rank.read(own), slice(expected, rank.me, shard));
    EXPECT_TRUE(in_place || rank.read(in) == mine) << "the input was changed";
  }
}

TEST(Nccl, ReducesEveryTypeWithEveryOperation) {
  on_ranks(4, [](Rank& rank) {
    for (const DataType type : nccl_types()) {
      for (const ncclRedOp_t op : {ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg}) {
        SCOPED_TRACE(std::string(to_string(type)) + " with operation " + std::to_string(op));
        check_reductions(rank, type, op, 67, reduced(4, std::size_t{4} * 67, type, op));
      }
    }
  });
}

TEST(Nccl, MultipliesEachRanksInputByItsOwnFactor) {
  on_ranks(2, [](Rank& rank) {
    const auto factor = [](int of) { return of + 1.0; };
    const auto check = [&](DataType type, ncclScalarResidence_t residence, std::size_t shard) {
      SCOPED_TRACE(to_string(type));
      support::Bytes on_host = support::from_doubles(type, {factor(rank.me)});
      const Array on_device = rank.array({0}, type);
      ncclRedOp_t op{};
      ok(ncclRedOpCreatePreMulSum(&op, residence == ncclScalarDevice ? on_device.data : on_host.data(), code_of(type),
                                  residence, rank.comm));
      rank.write(on_device, {factor(rank.me)});  // it is read when the operation runs, and the host's at once
      std::ranges::fill(on_host, std::byte{});
      check_reductions(rank, type, op, shard, reduced(2, 2 * shard, type, ncclSum, factor));
      ok(ncclRedOpDestroy(op, rank.comm));
    };
    for (const DataType type : nccl_types()) {
      check(type, ncclScalarDevice, 33);
      check(type, ncclScalarHostImmediate, 33);
    }
    check(DataType::float64, ncclScalarHostImmediate, (std::size_t{1} << 20) + 5);  // more than the drop-in's scratch
  });
}

TEST(Nccl, CopiesByEveryCollective) {
  on_ranks(3, [](Rank& rank) {
    for (const std::size_t count : {0U, 5U, 40'001U}) {
      const auto part = [&](int from, int to) { return Values(count, (10 * from) + to); };
      const auto whole = [](const std::function<Values(int)>& of) {
        Values all;
        for (const int peer : {0, 1, 2}) std::ranges::copy(of(peer), std::back_inserter(all));
        return all;
      };
      const Array parts = rank.array(whole([&](int to) { return part(rank.me, to); }));
      const Array one = rank.array(Values(count, -1));
      const Array all = rank.array(Values(3 * count, -1));
      const auto own = static_cast<unsigned>(rank.me) * count;

      ok(ncclGather(parts.data, rank.me == 2 ? all.data : nullptr, count, ncclFloat, 2, rank.comm, rank.stream));
      EXPECT_EQ(rank.read(all), rank.me == 2 ? whole([&](int from) { return part(from, 0); }) : Values(3 * count, -1));
      ok(ncclScatter(rank.me == 1 ? parts.data : nullptr, one.data, count, ncclFloat, 1, rank.comm, rank.stream));
      EXPECT_EQ(rank.read(one), part(1, rank.me));
      ok(ncclBcast(one.data, count, ncclFloat, 2, rank.comm, rank.stream));
      EXPECT_EQ(rank.read(one), part(1, 2));
      ok(ncclBroadcast(rank.me == 2 ? parts.data : nullptr, one.data, count, ncclFloat, 2, rank.comm, rank.stream));
      EXPECT_EQ(rank.read(one), part(2, 0));
      ok(ncclAlltoAll(parts.data, all.data, count, ncclFloat, rank.comm, rank.stream));
      EXPECT_EQ(rank.read(all), whole([&](int from) { return part(from, rank.me); }));
      ok(ncclAllGather(parts.at(count), all.data, count, ncclFloat, rank.comm, rank.stream));
      EXPECT_EQ(rank.read(all), whole([&](int from) { return part(from, 1); }));
      ok(ncclAllGather(parts.at(own), parts.data, count, ncclFloat, rank.comm, rank.stream));
      EXPECT_EQ(rank.read(parts), whole([&](int from) { return part(from, from); }));
    }
  });
}

TEST(Nccl, MatchesMessagesInOrderAndRunsNestedGroupsAtTheOutermostEnd) {
  on_ranks(3, [](Rank& rank) {
    std::vector<Array> received;
    const Array total = rank.array({1});
    std::vector<Array> sent;
    for (const std::size_t count : {100'000U, 1U, 100'000U}) {
      sent.push_back(rank.array(Values(count, static_cast<double>(sent.size()) + (10 * rank.me))));
      for (int peer = 0; peer < 3; ++peer) received.push_back(rank.array(Values(count)));
    }
    ok(ncclGroupStart());
    ok(ncclGroupStart());
    for (const Array& x : sent) {
      for (int peer = 0; peer < 3; ++peer) ok(ncclSend(x.data, x.count, ncclFloat, peer, rank.comm, rank.stream));
    }
    ok(ncclGroupEnd());
    ok(ncclAllReduce(total.data, total.data, 1, ncclFloat, ncclSum, rank.comm, rank.stream));
    for (int index = 0; const Array& x : received)
      ok(ncclRecv(x.data, x.count, ncclFloat, index++ % 3, rank.comm, rank.stream));
    ok(ncclGroupEnd());
    EXPECT_EQ(rank.read(total), Values{3});
    for (int index = 0; const Array& x : received) {
      const auto [message, peer] = std::div(index++, 3);
      EXPECT_EQ(rank.read(x), Values(x.count, message + (10 * peer)));
    }

    if (rank.me == 0) ok(ncclSend(sent[2].data, sent[2].count, ncclFloat, 1, rank.comm, rank.stream));
    if (rank.me == 1) ok(ncclRecv(sent[0].data, sent[0].count, ncclFloat, 0, rank.comm, rank.stream));
    EXPECT_EQ(rank.read(sent[0]).back(), rank.me == 1 ? 2 : 10 * rank.me);
  });
}

TEST(Nccl, ReplaysAGraphWithNewInput) {
  on_ranks(2, [](Rank& rank) {
    const Array x = rank.array({0});
    const Array y = rank.array({0});
    const auto step = [&] {
      ok(ncclAllReduce(x.data, x.data, 1, ncclFloat, ncclSum, rank.comm, rank.stream));
      ok(ncclGroupStart());
      ok(ncclSend(x.data, 1, ncclFloat, 1 - rank.me, rank.comm, rank.stream));
      ok(ncclRecv(y.data, 1, ncclFloat, 1 - rank.me, rank.comm, rank.stream));
      ok(ncclGroupEnd());
    };
    step();
    const support::Work replay = rank.processor->capture(step);
    for (const double input : {1, 2, 3}) {
      rank.write(x, {input});
      replay();
      EXPECT_EQ(rank.read(y), Values{2 * input});
    }
    rank.processor->drop_graphs();
  });
}

TEST(Nccl, WorksInWindowsAndRegisteredMemory) {
  on_ranks(2, [](Rank& rank) {
    constexpr std::size_t bytes = 4 << 20;
    void* block = nullptr;
    ok(ncclMemAlloc(&block, bytes));
    const auto sum_at = [&](std::size_t offset) {
      const Array x{static_cast<std::byte*>(block) + offset, 100'000, DataType::float32};
      rank.write(x, values_of_rank(rank.me, x.count));
      ok(ncclAllReduce(x.data, x.data, x.count, ncclFloat, ncclSum, rank.comm, rank.stream));
      EXPECT_EQ(rank.read(x), reduced(2, x.count, x.type, ncclSum));
    };
    for (const std::size_t size : {bytes, bytes / 2, bytes}) {
      ncclWindow_t window = nullptr;
      ok(ncclCommWindowRegister(rank.comm, block, size, &window, NCCL_WIN_COLL_SYMMETRIC));
      sum_at(256);
      if (size != bytes) sum_at(size + (std::size_t{256} * static_cast<unsigned>(rank.me)));
      ok(ncclCommWindowDeregister(rank.comm, window));
      sum_at(std::size_t{256} * static_cast<unsigned>(rank.me));
    }
    void* registration = nullptr;
    ok(ncclCommRegister(rank.comm, block, bytes, &registration));
    sum_at(0);
    ok(ncclCommDeregister(rank.comm, registration));
    rank.all->arrive_and_wait();
    ok(ncclMemFree(block));
  });
}

}  // namespace
}  // namespace peerheap::drop_in
