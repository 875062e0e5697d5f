#include "nccl/comm.hpp"

#include <algorithm>
#include <cstring>

#include "base/text.hpp"
#include "bootstrap/meeting_address.hpp"
#include "exec/cuda/deferred_free.hpp"
#include "exec/cuda/gpu.hpp"
#include "peerheap/errors.hpp"

namespace peerheap::nccl {
namespace {

using bootstrap::MeetingAddress;

constexpr std::size_t slot_bytes = 256;  // for each rank; more goes in several rounds

// For a rank's last words to leave, which NCCL sends from a thread after its kernel has ended.
constexpr os::Duration time_to_flush{30};

Config config_for(Comm::Purpose purpose) {
  Config config;
  if (purpose == Comm::Purpose::hosts) config.least_blocks = config.most_blocks = 1;
  return config;
}

Id ask_for_id() {
  Id id;
  library().check(library().ncclGetUniqueId(&id), "cannot make an id");
  return id;
}

/// A communicator does not block if it is the user's, or if NCCL_COMM_BLOCKING overrides our settings.
int settled(int result, ncclComm* handle) {
  os::poll_until([&] { return result != in_progress || library().ncclCommGetAsyncError(handle, &result) != success; });
  return result;
}

}  // namespace

int Comm::start_joining(const Id& id, int rank, int size, ncclComm** handle) {
  const MeetingAddress none("");
  Config config = config_for(Purpose::hosts);
  config.blocking = 0;
  const int result = library().ncclCommInitRankConfig(handle, size, id, rank, &config);
  return result == success ? in_progress : result;  // it may report success while the work goes on
}

Id Comm::make_id() {
  const MeetingAddress none("");
  return ask_for_id();
}

std::shared_ptr<Comm> Comm::join(const Meeting& meeting, int rank, int size, std::optional<int> gpu, Purpose purpose,
                                 const WaitPolicy& policy) {
  const MeetingAddress address(meeting.address);
  const Id id = meeting.id ? *meeting.id : ask_for_id();
  const std::string what =
      meeting.id ? "the ranks cannot meet" : text("the ranks cannot meet at ", meeting.address, " (see PEERHEAP_ROOT)");
  const auto made = std::make_shared<std::shared_ptr<Comm>>();
  (meeting.id ? policy.once_met() : policy).run(gpu, [=](CUstream_st* /*stream*/) {
    Config config = config_for(purpose);
    ncclComm* handle = nullptr;
    const int result = library().ncclCommInitRankConfig(&handle, size, id, rank, &config);
    library().check(settled(result, handle), what.c_str());
    *made = std::make_shared<Comm>(handle, purpose);
  });
  return *made;
}

std::shared_ptr<Comm> Comm::join(bootstrap::HostGroup& host_group, const char* operation, std::optional<int> gpu,
                                 Purpose purpose) {
  Id id;
  const auto parts = host_group.agree(operation, [&] {
    (void)library();
    if (host_group.rank() == 0) id = make_id();
    return bootstrap::Part{{id.bytes.begin(), id.bytes.end()}};
  });
  parts.front().bytes.copy(id.bytes.data(), id.bytes.size());
  std::shared_ptr<Comm> comm;
  host_group.fail_on_error([&] {
    comm = join({id}, host_group.rank(), host_group.size(), gpu, purpose, WaitPolicy::of(host_group, operation));
  });
  return comm;
}

std::shared_ptr<Comm> Comm::borrow(ncclComm* handle) { return std::make_shared<Comm>(handle, std::nullopt); }

std::shared_ptr<Comm> Comm::split(std::optional<int> color, int key, Purpose purpose, const WaitPolicy& policy) {
  const auto made = std::make_shared<std::shared_ptr<Comm>>();
  call("cannot split a communicator", policy.once_met(), [=](ncclComm* parent, CUstream_st* /*stream*/) {
    Config config = config_for(purpose);
    ncclComm* child = nullptr;
    const int result = settled(library().ncclCommSplit(parent, color.value_or(no_color), key, &child, &config), parent);
    if (result == success && child != nullptr) *made = std::make_shared<Comm>(child, purpose);
    return result;
  });
  return *made;
}

Comm::Comm(ncclComm* handle, std::optional<Purpose> purpose) : handle_(handle), purpose_(purpose) {
  const Library& nccl = library();
  constexpr const char* what = "cannot examine the communicator";
  nccl.check(nccl.ncclCommUserRank(handle, &rank_), what);
  nccl.check(nccl.ncclCommCount(handle, &size_), what);
  if (!nccl.works_on_host_memory) nccl.check(nccl.ncclCommCuDevice(handle, &gpu_.emplace()), what);
}

Comm::~Comm() {  // NOLINT(bugprone-exception-escape): only if the host is out of memory
  if (!purpose_ || aborted_) return;
  // NCCL frees a revoked communicator without waiting for the graphs that hold its calls, whose ends then write to it.
  if (stopped_ && lent_) return;
  // Destroying waits for the machine's other ranks, and aborting drops what has not been sent yet.
  const bool flushes = !stopped_ && purpose_ != Purpose::windows;
  const auto end = [gpu = gpu_, handle = handle_, flushes](const std::byte* /*nothing*/) {
    run_in_background(gpu, [=] { flushes ? library().ncclCommDestroy(handle) : library().ncclCommAbort(handle); });
  };
  // NCCL frees GPU memory then, which must wait for a quiet moment. One for windows goes with the last of those.
  gpu_&& flushes ? (void)exec::defer_free_when_dropped(*gpu_, {static_cast<std::byte*>(nullptr), end}) : end(nullptr);
}

std::optional<int> Comm::use(const std::function<int(ncclComm*)>& function) {
  std::unique_lock lock(mutex_);
  if (stopped_) return std::nullopt;
  ++users_;
  lock.unlock();
  const int result = function(handle_);
  lock.lock();
  --users_;
  return result;
}

void Comm::note(int result) {
  const std::scoped_lock lock(mutex_);
  if (result != success && !error_ && !stopped_) error_ = library().describe(result);
}

void Comm::call(const char* what, const WaitPolicy& policy, std::function<int(ncclComm*, CUstream_st*)> function) {
  const auto lost = [&](const std::string& why) {
    return PeerLost(text("rank ", policy.rank, " was in ", policy.operation,
                         " when NCCL failed. Another rank may have died, left or failed; NCCL says ", why),
                    -1, policy.operation);
  };
  WaitPolicy watchful = policy;
  watchful.look_around = [&] {
    policy.look_around();
    if (const auto why = error()) throw lost(*why);
  };
  const auto refusal = std::make_shared<std::optional<std::string>>();
  try {
    watchful.run(gpu_, [self = shared_from_this(), refusal, function = std::move(function)](CUstream_st* stream) {
      const int result =
          self->use([&](ncclComm* handle) { return settled(function(handle, stream), handle); }).value_or(success);
      result == invalid_argument || result == invalid_usage ? (void)refusal->emplace(library().describe(result))
                                                            : self->note(result);
    });
    // A kernel that was told to stop ends like one that has its data.
    watchful.look_around();
    if (use([](ncclComm* /*handle*/) { return success; }) != success) throw lost("it was stopped");
  } catch (const Error&) {
    stop();
    throw;
  }
  if (*refusal) throw InvalidArgument(text(what, ": NCCL says ", **refusal));
}

std::shared_ptr<std::byte> Comm::host_bytes(std::size_t bytes) const {
  if (gpu_) return exec::allocate_pinned(*gpu_, bytes);
  const auto plain = std::make_shared<std::vector<std::byte>>(bytes);
  return {plain, plain->data()};
}

std::vector<std::string> Comm::all_gather(const std::string& mine, const WaitPolicy& policy) {
  constexpr std::size_t room = slot_bytes - sizeof(std::size_t);
  // NCCL connects in the first one, which follows the making of our own communicators at once.
  const WaitPolicy chosen = purpose_ && !slots_ ? policy.once_met() : policy;
  if (!slots_) slots_ = host_bytes(slot_bytes * static_cast<std::size_t>(size_));
  const auto slot = [this](int rank) { return slots_.get() + (slot_bytes * static_cast<std::size_t>(rank)); };
  std::vector<std::string> all(static_cast<std::size_t>(size_));
  for (std::size_t done = 0, longest = 1; done < longest; done += room) {
    const std::size_t length = mine.size();
    std::memcpy(slot(rank_), &length, sizeof(length));
    if (done < length) mine.copy(reinterpret_cast<char*>(slot(rank_) + sizeof(length)), room, done);
    call("cannot gather", chosen, [slots = slots_, own = slot(rank_)](ncclComm* handle, CUstream_st* stream) {
      return library().ncclAllGather(own, slots.get(), slot_bytes, uint8_type, handle, stream);
    });
    for (int rank = 0; std::string& theirs : all) {
      std::size_t whole = 0;
      std::memcpy(&whole, slot(rank), sizeof(whole));
      longest = std::max(longest, whole);
      theirs.append(reinterpret_cast<const char*>(slot(rank++) + sizeof(whole)), std::min(whole - theirs.size(), room));
    }
  }
  return all;
}

void Comm::connect(std::span<const int> peers, const WaitPolicy& policy) {
  constexpr std::size_t word = 16;
  const auto words = host_bytes((peers.size() + 1) * word);
  std::vector<Transfer> both_ways;
  for (std::byte* next = words.get(); const int peer : peers) {
    both_ways.push_back({peer, words.get(), word, true});
    both_ways.push_back({peer, next += word, word, false});
  }
  call("cannot connect", policy.once_met(),
       [this, words, both_ways](ncclComm* /*handle*/, CUstream_st* stream) { return group(both_ways, stream); });
}

int Comm::group(std::span<const Transfer> transfers, CUstream_st* stream) const {
  const Library& nccl = library();
  int result = nccl.ncclGroupStart();
  if (result != success) return result;
  for (const auto& [peer, data, bytes, sends] : transfers) {
    if (result != success) break;
    result = sends ? nccl.ncclSend(data, bytes, uint8_type, peer, handle_, stream)
                   : nccl.ncclRecv(data, bytes, uint8_type, peer, handle_, stream);
  }
  const int ended = settled(nccl.ncclGroupEnd(), handle_);
  return result != success ? result : ended;
}

// NOLINTNEXTLINE(bugprone-exception-escape): only if the host is out of memory
bool Comm::transfer(std::span<const Transfer> transfers, CUstream_st* stream) noexcept {
  if (gpu_ && exec::is_being_captured(stream)) in_graphs_ = true;
  const auto result = use([&](ncclComm* /*handle*/) { return group(transfers, stream); });
  note(result.value_or(success));
  return result == success;
}

std::optional<std::string> Comm::error() {
  const std::scoped_lock lock(mutex_);
  int state = success;
  if (!error_ && !stopped_) library().ncclCommGetAsyncError(handle_, &state);
  if (state != success && state != in_progress) error_ = library().describe(state);
  return error_;
}

// NOLINTNEXTLINE(bugprone-exception-escape): only if the host is out of memory
void Comm::stop() noexcept {
  const std::scoped_lock lock(mutex_);
  if (purpose_ && !std::exchange(stopped_, true))
    run_in_background(gpu_, [self = shared_from_this()] { self->end_waits(); });
}

/// Aborting frees the handle, so a thread that is inside NCCL must be got out first. Revoking does that. But only an
/// abort ends the kernels of later replays, and it keeps the communicator for its graphs only if that was not revoked.
void Comm::end_waits() {
  std::this_thread::sleep_for(time_to_flush);
  const auto unused = [this] {
    const std::scoped_lock lock(mutex_);
    return users_ == 0;
  };
  if (purpose_ == Purpose::windows || (!in_graphs_ && !unused())) {
    library().ncclCommRevoke(handle_, 0);
    if (purpose_ == Purpose::windows || !os::poll_for(std::chrono::seconds(60), unused)) return;
  }
  aborted_ = true;
  library().ncclCommAbort(handle_);
}

}  // namespace peerheap::nccl
