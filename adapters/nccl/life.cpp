// The calls that ask about a communicator, and those that end it.
#include <chrono>
#include <thread>

#include "entry.hpp"

namespace peerheap_nccl {
namespace {

using Clock = std::chrono::steady_clock;

/// For work that its peers have already done their part of.
constexpr std::chrono::milliseconds time_to_finish{100};

/// For threads and kernels that have been told to stop. A stream may also be held by work that is not ours.
constexpr std::chrono::milliseconds time_to_stop{2000};

template <class Done>
bool poll_for(std::chrono::milliseconds limit, const Done& done) {
  for (const auto deadline = Clock::now() + limit; !done();
       std::this_thread::sleep_for(std::chrono::microseconds(200))) {
    if (Clock::now() > deadline) return false;
  }
  return true;
}

bool falls_idle(peerheap_comm* core, std::chrono::milliseconds limit) {
  const auto deadline = Clock::now() + limit;
  bool late = false;
  run_interruptibly([&] { (void)peerheap_comm_synchronize_all(core); }, [&] { return late = Clock::now() > deadline; });
  return !late;
}

/// Programs end their communicators in a group, since NVIDIA's library can deadlock if they go one by one.
Result end_real(const char* function, Handle real) {
  open_real_groups();
  return call_real(function, real);
}

void stop_work(peerheap_comm* core) {
  check(peerheap_comm_abort(core));
  falls_idle(core, time_to_stop);
}

/// Programs also abort a communicator that they have finished with. So peers hear of it only if it cuts something
/// short.
void abort_comm(Comm& comm) {
  comm.aborted = true;
  poll_for(time_to_stop, [&] { return !comm.is_setting_up(); });
  if (!comm.forget()) return;
  if (comm.real() != nullptr) return (void)end_real("ncclCommAbort", comm.real());
  peerheap_comm* core = comm.core_or_null();
  if (core == nullptr) return;
  if (!falls_idle(core, time_to_finish) || !poll_for(time_to_finish, [&] { return comm.has_one_user(); }))
    stop_work(core);
}

void destroy_comm(Comm& comm) {
  // While this waits, another thread can still find the communicator and abort it.
  while (!poll_for(time_to_stop, [&] { return !comm.is_setting_up(); })) {
  }
  peerheap_comm* core = comm.core_or_null();
  const peerheap_status drained = core != nullptr ? peerheap_comm_synchronize_all(core) : PEERHEAP_SUCCESS;
  if (!comm.forget()) return;
  if (comm.real() != nullptr) return (void)end_real("ncclCommDestroy", comm.real());
  if (!comm.revoked) check(drained);
  if (core != nullptr && poll_for(time_to_stop, [&] { return comm.has_one_user(); })) check(peerheap_comm_close(core));
}

Result state_of(Comm& comm) {
  if (comm.is_setting_up()) return Result::in_progress;
  return guarded([&] {
    comm.throw_if_set_up_failed();
    if (comm.real() == nullptr && !comm.revoked) check(peerheap_comm_check(comm.core()));
  });
}

template <class End>
Result end_with(const char* function, Handle handle, const End& end) {
  if (handle == nullptr) return Result::success;
  return guarded([&] {
    if (!is_ours(handle)) return end_real(function, handle);
    end(*Comm::find(handle));
    return Result::success;
  });
}

}  // namespace

extern "C" {

Result ncclGetVersion(int* version) {
  return guarded([&] {
    need(version, "version") = newest_version;
    // That of the library which may get the program's communicators, so that it asks for nothing newer.
    if (!why_no_real()) call_real("ncclGetVersion", version);
  });
}

Result ncclCommCount(Handle comm, int* count) {
  return entry<ncclCommCount>(__func__, comm, count).query([&](Comm& it) { need(count, "count") = it.size(); });
}

Result ncclCommUserRank(Handle comm, int* rank) {
  return entry<ncclCommUserRank>(__func__, comm, rank).query([&](Comm& it) { need(rank, "rank") = it.rank(); });
}

Result ncclCommCuDevice(Handle comm, int* gpu) {
  return entry<ncclCommCuDevice>(__func__, comm, gpu).query([&](Comm& it) { need(gpu, "device") = it.gpu; });
}

Result ncclCommGetAsyncError(Handle comm, Result* state) {
  bool passed_on = true;
  const Result result = entry<ncclCommGetAsyncError>(__func__, comm, state).query([&](Comm& it) {
    passed_on = false;
    need(state, "asyncError") = state_of(it);
  });
  if (result == Result::success && passed_on) (void)guarded([&] { return check_real(*state); });  // to keep its text
  return result;
}

Result ncclCommFinalize(Handle comm) {
  if (comm == nullptr) return Result::success;
  return entry<ncclCommFinalize>(__func__, comm).run([](Comm& it) {
    peerheap_comm* core = it.usable_core();
    it.finalized = true;
    return submit_set_up({it.shared_from_this(), [core] { check(peerheap_comm_synchronize_all(core)); }});
  });
}

Result ncclCommRevoke(Handle comm, int flags) {
  if (comm == nullptr) return Result::success;
  return entry<ncclCommRevoke>(__func__, comm, flags).query([&](Comm& it) {
    if (flags != 0) refuse("revokeFlags is ", flags, ", and must be 0");
    peerheap_comm* core = it.usable_core();
    it.revoked = true;
    stop_work(core);
  });
}

Result ncclCommAbort(Handle comm) { return end_with(__func__, comm, &abort_comm); }
Result ncclCommDestroy(Handle comm) { return end_with(__func__, comm, &destroy_comm); }
}

}  // namespace peerheap_nccl
