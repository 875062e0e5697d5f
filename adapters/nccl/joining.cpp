#include "joining.hpp"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <random>
#include <thread>
#include <utility>

#include "real.hpp"

namespace peerheap_nccl {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int ranks_on_a_machine = 64;
constexpr std::chrono::seconds time_before_trial{1};
constexpr std::chrono::minutes time_after_failed_trial{10};  // for ranks that are only late, and do not need it
constexpr std::int64_t no_deadline_ms = 1'000'000'000'000;   // the longest that peerheap takes

UniqueId real_id_in(const OwnId& id) {
  UniqueId real{};
  std::ranges::copy(id.real, real.bytes.begin());
  return real;
}

/// A communicator of NVIDIA's library, which is aborted unless it is released.
class RealComm {
 public:
  explicit RealComm(const Comm& owner) : owner_(owner) {}
  RealComm(const RealComm&) = delete;
  RealComm& operator=(const RealComm&) = delete;
  ~RealComm() {
    try {
      if (handle != nullptr) call_real("ncclCommAbort", handle);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): nothing depends on it any more
    }
  }

  void start(std::vector<UniqueId> ids, int rank, int size, Config* config) {
    for (UniqueId& id : ids) {
      if (const auto own = OwnId::from(id)) id = real_id_in(*own);
    }
    if (owner_.gpu >= 0) check(peerheap_set_current_gpu(owner_.gpu));
    ids.size() == 1
        ? call_real("ncclCommInitRankConfig", &handle, size, ids.front(), rank, config)
        : call_real("ncclCommInitRankScalable", &handle, size, rank, static_cast<int>(ids.size()), ids.data(), config);
  }

  [[nodiscard]] bool is_ready() const {
    Result state = Result::success;
    call_real("ncclCommGetAsyncError", handle, &state);
    return check_real(state) == Result::success;
  }

  void wait() const {
    while (!is_ready()) {
      if (owner_.aborted) throw Error(Result::invalid_usage, "the communicator was aborted while it was set up");
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }

  Handle handle = nullptr;

 private:
  const Comm& owner_;
};

void hand_over(Comm& comm, RealComm& real, int rank, int size, const char* why) {
  real.wait();
  comm.pass_to(std::exchange(real.handle, nullptr));
  inform(text("rank ", rank, " of ", size, " goes to NVIDIA's NCCL, since ", why));
}

/// Carries an exception across the C API.
struct Question {
  static bool ask(void* self) noexcept {
    try {
      return static_cast<Question*>(self)->answer();
    } catch (...) {
      static_cast<Question*>(self)->failure = std::current_exception();
      return true;
    }
  }

  std::function<bool()> answer;
  std::exception_ptr failure;
};

/// Returns false if `give_up` does.
bool try_this_machine(Comm& comm, std::uint64_t name, int rank, int size, const std::function<bool()>& give_up) {
  Question question{give_up, nullptr};
  peerheap_comm_options options{};
  options.timeout_ms = variable("PEERHEAP_TIMEOUT").empty() ? no_deadline_ms : 0;
  options.tolerate_exits = true;  // NCCL's programs may end by `_exit`, as Python's workers do
  options.has_gpu = comm.gpu >= 0;
  options.gpu = std::max(comm.gpu, 0);
  peerheap_comm* core = nullptr;
  check(
      peerheap_comm_from_name(text("drop-in ", name).c_str(), rank, size, &Question::ask, &question, &options, &core));
  if (question.failure) std::rethrow_exception(question.failure);
  if (core == nullptr) return false;
  comm.serve_with(core, name, "all ranks are on this machine");
  return true;
}

void decide_and_join(Comm& comm, const OwnId& id, int rank, int size, KeptConfig& config) {
  RealComm real(comm);  // first, since the trial's split writes to it until the trial is aborted
  RealComm trial(comm);
  const auto start_trial = [&] {
    Config non_blocking{.blocking = 0, .least_blocks = 1, .most_blocks = 1};
    trial.start({id.packed()}, rank, size, &non_blocking);
  };
  if (id.machine == this_machine()) {
    const bool may_span = id.has_real && (comm.gpu >= 0 || !variable("PEERHEAP_NCCL_LIBRARY").empty());
    const auto trial_at = Clock::now() + time_before_trial;
    std::exception_ptr failure;
    Clock::time_point failed_at;
    const auto trial_is_complete = [&] {
      if (failure && Clock::now() > failed_at + time_after_failed_trial) std::rethrow_exception(failure);
      if (failure || !may_span || Clock::now() < trial_at) return false;
      try {
        if (trial.handle == nullptr) start_trial();
        return trial.is_ready();
      } catch (const Error& error) {
        failure = std::current_exception();
        failed_at = Clock::now();
        warn(text("rank ", rank,
                  " can only wait for ranks of this machine, since NVIDIA's NCCL has failed: ", error.what()));
        return false;
      }
    };
    if (try_this_machine(comm, id.name, rank, size, trial_is_complete)) return;
  } else {
    start_trial();
    trial.wait();
  }
  call_real("ncclCommSplit", trial.handle, 0, rank, &real.handle, config.get());
  trial.wait();
  if (variable("NCCL_COMM_SPLIT_SHARE_RESOURCES") == "1") trial.handle = nullptr;  // aborting it would abort both
  hand_over(comm, real, rank, size, "not all ranks are on the machine that made the id");
}

}  // namespace

std::optional<OwnId> OwnId::from(const UniqueId& id) {
  if (!std::equal(expected_mark.begin(), expected_mark.end(), id.bytes.begin())) return std::nullopt;
  return std::bit_cast<OwnId>(id);
}

UniqueId make_id() {
  // With NCCL_COMM_ID each rank may make an id for itself, and only NVIDIA's are then all the same.
  const bool must_be_real = is_told_to_pass_on() || !variable("NCCL_COMM_ID").empty();
  OwnId own{.machine = this_machine(), .name = random_name()};
  UniqueId real{};
  try {
    if (const auto obstacle = why_no_real())
      throw Error(Result::invalid_usage, "peerheap: PEERHEAP_NCCL_PASS_ON or NCCL_COMM_ID is set, but " + *obstacle);
    call_real("ncclGetUniqueId", &real);
  } catch (const Error&) {
    if (must_be_real) throw;
    return own.packed();  // which serves the ranks of one machine
  }
  own.has_real = true;
  std::copy_n(real.bytes.begin(), own.real.size(), own.real.begin());
  const bool trial_would_block = variable("NCCL_COMM_BLOCKING") == "1";
  return must_be_real || trial_would_block || real_id_in(own).bytes != real.bytes ? real : own.packed();
}

KeptConfig::KeptConfig(const Config* config) : words_(config != nullptr ? (config->size / sizeof(Config)) + 1 : 1) {
  if (config != nullptr) std::memcpy(static_cast<void*>(words_.data()), config, config->size);
  if (get()->network != nullptr) get()->network = (network_ = std::make_shared<std::string>(get()->network))->c_str();
}

void join(Comm& comm, const std::vector<UniqueId>& ids, int rank, int size, KeptConfig config) {
  const auto own = OwnId::from(ids.front());
  const bool can_serve = own && own->machine == this_machine() && size <= ranks_on_a_machine;
  if (!can_serve) {
    auto obstacle = why_no_real();
    if (!obstacle && own && !own->has_real) obstacle = "the process that made the id has none";
    if (obstacle) {
      throw Error(Result::invalid_usage,
                  text("peerheap: rank ", rank, " needs NVIDIA's NCCL, since ",
                       own ? "the ranks do not fit the machine that made the id" : "the id is not from this library",
                       ", but ", *obstacle));
    }
  }
  if (own && size <= ranks_on_a_machine) return decide_and_join(comm, *own, rank, size, config);
  RealComm real(comm);
  real.start(ids, rank, size, config.get());
  hand_over(comm, real, rank, size, own ? "one machine has at most 64 ranks" : "the id is one of its own");
}

void join_on_this_machine(Comm& comm, std::uint64_t name, int rank, int size) {
  try_this_machine(comm, name, rank, size, [] { return false; });
}

std::uint64_t random_name() {
  std::random_device random;
  return std::uniform_int_distribution<std::uint64_t>()(random);
}

std::uint64_t derived_name(std::uint64_t parent, const std::string& how) {
  std::uint64_t hash = parent;  // by FNV-1a, which is the same in every build
  for (const char letter : how) hash = (hash ^ static_cast<unsigned char>(letter)) * 0x100000001B3;
  return hash;
}

}  // namespace peerheap_nccl
