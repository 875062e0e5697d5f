#include "conformance/harness.hpp"

#include <algorithm>
#include <thread>

#include "base/os/process.hpp"
#include "exec/host/host_executor.hpp"
#include "ops/halo/plan.hpp"
#include "peer/disguised_driver.hpp"
#include "peer/stand_in.hpp"
#include "runtime/context.hpp"

namespace peerheap::test {
namespace {

constexpr std::byte guard{0xA5};

std::optional<int> launched_ranks() { return os::env_integer("PEERHEAP_SIZE", 1, rank_limit); }

std::vector<Config> on_one_machine() {
  std::vector<Config> all;
  for (const int ranks : {1, 2, 3, 4, 5, 8, 64}) {
    for (const Memory memory : {Memory::host, Memory::cuda, Memory::pinned, Memory::nccl}) {
      for (const Mode mode : {Mode::eager, memory == Memory::host ? Mode::lanes : Mode::graph}) {
        if (ranks == 64 && (memory != Memory::host || mode != Mode::eager)) continue;
        if (ranks == 5 && (memory == Memory::pinned || memory == Memory::nccl || mode != Mode::eager)) continue;
        all.push_back({memory, ranks, mode});
      }
    }
  }
  for (const int ranks : {1, 2, 3}) all.push_back({Memory::nccl, ranks, Mode::eager, /*on_gpu=*/false});
  return all;
}

std::vector<Config> on_several_machines() {
  std::vector<Config> all{{Memory::host, 2, Mode::eager, false, "ab"},
                          {Memory::host, 5, Mode::eager, false, "abacb"},
                          {Memory::host, 4, Mode::lanes, false, "abab"},
                          {Memory::nccl, 4, Mode::eager, false, "aabb"},
                          {Memory::nccl, 4, Mode::eager, true, "aabb"}};
  for (const char* machines : {"aabb", "abbb"}) {
    all.push_back({Memory::host, 4, Mode::eager, false, machines});
    for (const Mode mode : {Mode::eager, Mode::graph}) all.push_back({Memory::cuda, 4, mode, true, machines});
  }
  return all;
}

template <class Keep>
auto configs(Keep keep, bool one_machine = true, bool several = false) {
  std::vector<Config> all = one_machine ? on_one_machine() : std::vector<Config>();
  if (several) std::ranges::copy(on_several_machines(), std::back_inserter(all));
  std::erase_if(all, [&](const Config& config) {
    return launched_ranks().value_or(config.ranks) != config.ranks || !keep(config);
  });
  return testing::ValuesIn(all);
}

std::string why_no_nccl(const Config& config) {
  if (!config.on_gpu && !os::env("PEERHEAP_NCCL_LIBRARY")) return "PEERHEAP_NCCL_LIBRARY does not name libfake-nccl.so";
  if (config.on_gpu && config.ranks > 1 && !launched_ranks()) return "NCCL needs ranks that are processes";
  if (config.on_gpu && !config.machines.empty() && !os::env("NCCL_HOSTID"))
    return "it needs peerheap launch --machines";
  try {
    return nccl::library().works_on_host_memory == config.on_gpu ? "that NCCL is for another processor" : "";
  } catch (const Error& error) {
    return error.what();
  }
}

/// With PEERHEAP_TEST_LINK, the ranks on one GPU seem to have one each, joined by that kind of link.
std::unique_ptr<DisguisedDriver> disguise_of(int rank, int ranks) {
  const auto link = os::env("PEERHEAP_TEST_LINK");
  if (!link) return nullptr;
  const peer::Reach reach = link == "nvlink" ? peer::Reach::atomics : peer::Reach::plain;
  auto driver = DisguisedDriver::of_rank(rank, ranks, [reach](int /*rank*/, int /*other*/) { return reach; });
  driver->hides_peers = link == "hidden";
  return driver;
}

const auto name = testing::PrintToStringParamName();

}  // namespace

INSTANTIATE_TEST_SUITE_P(, Conformance, configs([](const Config&) { return true; }), name);
INSTANTIATE_TEST_SUITE_P(, WithPeers, configs([](const Config& config) { return config.ranks > 1; }), name);
INSTANTIATE_TEST_SUITE_P(, FewPeers,
                         configs([](const Config& config) { return config.ranks > 1 && config.ranks <= 8; }), name);
INSTANTIATE_TEST_SUITE_P(, TwoRanks, configs([](const Config& config) { return config.ranks == 2; }), name);
INSTANTIATE_TEST_SUITE_P(, ThreeRanks, configs([](const Config& config) { return config.ranks == 3; }), name);
INSTANTIATE_TEST_SUITE_P(, OnGpu, configs([](const Config& config) { return config.ranks == 2 && config.on_gpu; }),
                         name);
INSTANTIATE_TEST_SUITE_P(, Anywhere, configs([](const Config&) { return true; }, true, true), name);
INSTANTIATE_TEST_SUITE_P(, FewAnywhere,
                         configs([](const Config& config) { return config.ranks > 1 && config.ranks <= 8; }, true,
                                 true),
                         name);
INSTANTIATE_TEST_SUITE_P(, Machines, configs([](const Config&) { return true; }, false, true), name);
INSTANTIATE_TEST_SUITE_P(, OnNccl, configs([](const Config& config) { return config.memory == Memory::nccl; }), name);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(FewAnywhere);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Machines);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(OnNccl);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(FewPeers);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(TwoRanks);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(ThreeRanks);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(OnGpu);

std::ostream& operator<<(std::ostream& out, const Config& config) {
  constexpr std::array modes{"eager", "graph", "lanes"};
  const bool fake = config.memory == Memory::nccl && !config.on_gpu;
  return out << (fake ? "fakenccl" : to_string(config.memory)) << '_'
             << (config.machines.empty() ? text(config.ranks) : config.machines) << '_'
             << modes.at(static_cast<std::size_t>(config.mode));
}

Rank::Rank(const Config& config, Communicator communicator, Communicator hosts, support::Processor& rank_processor)
    : comm(std::move(communicator)),
      processor(rank_processor),
      stream(processor.stream()),
      me(comm.rank()),
      size(comm.size()),
      next((me + 1) % size),
      previous((me + size - 1) % size),
      mode_(config.mode),
      hosts_(std::move(hosts)) {
  if (mode_ == Mode::lanes) dynamic_cast<exec::HostExecutor&>(detail::context_of(comm).executor()).set_lanes(2);
}

Work Rank::prepare(const Work& work) {
  if (mode_ != Mode::graph) return work;
  Work graph = processor.capture(work);
  meet();
  return graph;
}

void Rank::run(const Work& work) { run_alone(prepare(work)); }

void Rank::run_alone(const Work& work) {
  work();
  comm.synchronize(stream);
}

void Rank::meet() { barrier(hosts_); }

void Rank::skip_to(std::uint64_t count, Halo& halo) {
  const std::span<kernel::Word> rounds = detail::plan_of(halo).rounds();
  detail::context_of(comm).executor().write(rounds.data(), std::vector(rounds.size(), count).data(),
                                            rounds.size_bytes());
}

void Rank::skip_to(std::uint64_t count) {
  comm.synchronize(stream);
  meet();
  const detail::Context& context = detail::context_of(comm);
  const auto set = [&](auto& words) {
    const std::size_t bytes = sizeof(words);
    const std::vector<std::uint64_t> values(bytes / sizeof(count), count);
    context.executor().write(&words, values.data(), sizeof(words));
  };
  const kernel::Workspace& workspace = context.workspace();
  set(workspace.progress->step_and_sequence);
  set(workspace.progress->meetings);
  set(workspace.progress->opened);
  set(workspace.header()->flags);
  set(workspace.comm.counters->sent);
  set(workspace.comm.counters->taken);
  set(workspace.comm.counters->barriers);
  set(workspace.header()->signals.count);
  set(workspace.header()->signals.barrier);
  meet();
}

Arena::Arena(Rank& rank, std::size_t bytes, bool symmetric)
    : rank_(rank),
      buffer_(symmetric ? rank.comm.allocate<std::byte>(bytes + (3 * margin)) : Buffer<std::byte>()),
      start_(symmetric ? buffer_.data() : rank.processor.allocate(bytes + (3 * margin))) {}

std::byte* Arena::place(const Bytes& values, std::size_t offset) {
  before_ = margin + offset;
  bytes_ = values.size();
  Bytes whole(before_ + bytes_ + margin, guard);
  std::ranges::copy(values, whole.begin() + static_cast<std::ptrdiff_t>(before_));
  rank_.processor.write(start_, whole);
  return start_ + before_;
}

Bytes Arena::take() {
  const Bytes whole = rank_.processor.read(start_, before_ + bytes_ + margin);
  const auto begin = whole.begin() + static_cast<std::ptrdiff_t>(before_);
  const auto end = whole.end() - margin;
  EXPECT_EQ(std::count(whole.begin(), begin, guard), before_) << "bytes before the array were written";
  EXPECT_EQ(std::count(end, whole.end(), guard), margin) << "bytes after the array were written";
  return {begin, end};
}

testing::AssertionResult same_values(DataType type, const Bytes& expected, const Bytes& actual) {
  if (expected.size() != actual.size()) return testing::AssertionFailure() << "the sizes differ";
  const std::size_t index = support::first_difference(type, expected, actual);
  if (index * size_of(type) == expected.size()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "element " << index << " of " << expected.size() / size_of(type) << " is wrong";
}

void expect_mismatch(Rank& rank, const std::function<void(bool odd, std::byte* ordinary, std::byte* symmetric)>& call,
                     std::initializer_list<std::string> phrases, std::size_t bytes) {
  Arena ordinary(rank, bytes, false);
  Arena symmetric(rank, bytes, true);
  std::byte* first = ordinary.place(Bytes(bytes));
  std::byte* second = symmetric.place(Bytes(bytes));
  rank.skip_to(99);
  const Work enqueue = rank.prepare([&] { call(rank.me == 1, first, second); });
  rank.meet();
  const auto error = expect_error<Mismatch>(
      [&] {
        enqueue();
        rank.comm.synchronize(rank.stream);
      },
      phrases);
  EXPECT_EQ(error.sequence(), 100);

  rank.meet();
  ordinary.take();
  symmetric.take();
  expect_error<Mismatch>([&] { barrier(rank.comm, rank.stream); }, phrases);
  expect_error<Mismatch>([&] { (void)rank.comm.allocate<int>(1); }, phrases);
}

void Conformance::SetUp() {
  if (GetParam().on_gpu && exec::gpu_count() == 0) GTEST_SKIP() << exec::why_no_gpu();
  if (const auto why = GetParam().needs_nccl() ? why_no_nccl(GetParam()) : ""; !why.empty()) GTEST_SKIP() << why;
  options.memory = GetParam().memory;
  if (options.memory == Memory::pinned) options.workspace_bytes = 16 * mib;  // pinning takes time
  if (GetParam().mode == Mode::lanes) options.max_blocks = 2;
}

int Conformance::rounds(int wanted) {
  const Config& config = GetParam();
  if (config.ranks > 8) return std::max(wanted / 100, 3);
  return config.on_gpu && config.machines.empty() ? wanted : std::max(wanted / 10, 3);
}

int Conformance::ranks_here() { return launched_ranks() ? 1 : GetParam().ranks; }

bool Conformance::lacks_work_queues() { return GetParam().on_gpu && 5 * ranks_here() > 32 * exec::gpu_count(); }

void Conformance::on_ranks(const std::function<void(Rank&)>& test) {
  const Config& config = GetParam();
  const CommunicatorOptions for_hosts{
      .timeout = 60s, .memory = Memory::host, .workspace_bytes = mib, .host_id = "", .on_error = [](const Error&) {}};
  std::vector<std::unique_ptr<support::Processor>> processors(static_cast<std::size_t>(config.ranks));

  const auto be_rank = [&](const std::function<Communicator(bool hosts, const CommunicatorOptions&)>& join) {
    try {
      Communicator hosts = join(true, for_hosts);
      if (config.on_gpu) (void)exec::open_gpu(std::nullopt, hosts.rank());  // short timeouts must not cover this
      barrier(hosts);
      CommunicatorOptions own = options;
      own.host_id = config.machines.empty() ? "" : config.machines.substr(static_cast<std::size_t>(hosts.rank()), 1);
      const auto disguise = config.on_gpu ? disguise_of(hosts.rank(), hosts.size()) : nullptr;
      const auto stand_in = disguise ? std::make_unique<StandIn>(*disguise) : nullptr;
      Communicator comm = join(false, own);
      if (disguise && detail::context_of(comm).size() > 1) {
        EXPECT_NE(detail::context_of(comm).topology().link, Link::same_gpu);
      }
      SCOPED_TRACE(text("rank ", comm.rank()));
      auto& processor = processors[static_cast<std::size_t>(comm.rank())] = support::Processor::make(comm.gpu());
      Rank rank(config, std::move(comm), std::move(hosts), *processor);
      rank.meet();
      test(rank);
      if (config.needs_nccl()) processor->drop_graphs();  // NCCL's end waits for them
      try {
        rank.comm.close();
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a test's failure may reach a rank that is done with it
      }
    } catch (const std::exception& error) {
      ADD_FAILURE() << "unexpected exception: " << error.what();
    }
  };

  if (launched_ranks())
    return be_rank([](bool /*hosts*/, const auto& settings) { return Communicator::from_env(settings); });
  const ThreadRanks host_ranks(config.ranks);
  const ThreadRanks ranks(config.ranks);
  std::vector<std::jthread> threads;
  threads.reserve(processors.size());
  for (int rank = 0; rank < config.ranks; ++rank) {
    threads.emplace_back(be_rank, [&, rank](bool hosts, const auto& settings) {
      return Communicator::from_threads(hosts ? host_ranks : ranks, rank, settings);
    });
  }
}

}  // namespace peerheap::test
