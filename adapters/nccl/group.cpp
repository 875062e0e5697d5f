#include "group.hpp"

#include <algorithm>
#include <future>
#include <thread>
#include <utility>

#include "entry.hpp"

namespace peerheap_nccl {
namespace {

using Request = std::unique_ptr<peerheap_request, decltype(&peerheap_request_destroy)>;

Request post(const Comm& comm, const std::vector<peerheap_message>& messages, Stream stream) {
  peerheap_request* request = nullptr;
  check(peerheap_batch(comm.core(), messages.data(), messages.size(), stream, &request));
  return {request, &peerheap_request_destroy};
}

/// A group's calls on one communicator. Its messages are under way while its collectives run.
struct Calls {
  void post_messages() {
    for (const auto& [stream, messages] : by_stream) requests.emplace_back(stream, post(*comm, messages, stream));
  }
  void wait_for_messages() const {
    for (const auto& [stream, request] : requests) check(peerheap_request_wait(request.get(), stream));
  }

  std::shared_ptr<Comm> comm;
  std::vector<std::pair<Stream, std::vector<peerheap_message>>> by_stream{};
  std::vector<std::function<void()>> collectives{};
  std::vector<std::pair<Stream, Request>> requests{};
};

struct Group {
  Calls& calls_on(Comm& comm) {
    const auto found = std::ranges::find(calls, &comm, [](const Calls& it) { return it.comm.get(); });
    return found != calls.end() ? *found : calls.emplace_back(comm.shared_from_this());
  }

  std::vector<Calls> calls;
  std::vector<SetUp> set_ups;
  std::exception_ptr failure;
};

thread_local int depth = 0;
thread_local int real_depth = 0;
thread_local std::unique_ptr<Group> kept;

Group& group() { return kept ? *kept : *(kept = std::make_unique<Group>()); }

/// Each runs on a thread of its own, since one may wait for another. Throws the first failure.
void run_side_by_side(const std::vector<std::function<void()>>& jobs) {
  std::vector<std::future<void>> ends;
  ends.reserve(jobs.size());
  for (const auto& job : jobs) ends.push_back(std::async(std::launch::async, job));
  for (auto& end : ends) end.get();
}

void run(std::vector<Calls>& all) {
  for (Calls& calls : all) calls.post_messages();
  // On a GPU a collective only enqueues. On the CPU it waits for its peers, which this thread may be driving too.
  std::vector<std::function<void()>> waiting;
  for (const Calls& calls : all) {
    const auto enqueue = [&calls] {
      for (const auto& collective : calls.collectives) collective();
    };
    calls.comm->gpu >= 0 || calls.collectives.empty() ? enqueue() : (void)waiting.emplace_back(enqueue);
  }
  waiting.size() == 1 ? waiting.front()() : run_side_by_side(waiting);
  for (const Calls& calls : all) calls.wait_for_messages();
}

/// A call that blocks returns its failure. Only a communicator that it was to make is left failed.
void end(const SetUp& set_up, const std::exception_ptr& failure) {
  if (set_up.child) set_up.child->end_set_up(failure);
  const bool keeps_failure = !set_up.comm->settings.blocking || set_up.comm->core_or_null() == nullptr;
  set_up.comm->end_set_up(keeps_failure ? failure : nullptr);
}

void run(const SetUp& set_up) {
  try {
    run_interruptibly(set_up.work, [&] { return set_up.comm->aborted || (set_up.child && set_up.child->aborted); });
  } catch (...) {
    end(set_up, std::current_exception());
    throw;
  }
  end(set_up, nullptr);
}

/// Those of one communicator go in their order. None runs on this thread, whose GPU may not be theirs.
Result run(const std::vector<SetUp>& set_ups) {
  std::map<Comm*, std::vector<SetUp>> by_comm;
  for (const SetUp& set_up : set_ups) by_comm[set_up.comm.get()].push_back(set_up);
  std::vector<std::function<void()>> blocking;
  for (auto& [comm, own] : by_comm) {
    auto job = [own = std::move(own), blocks = comm->settings.blocking] {
      std::exception_ptr first;
      for (const SetUp& set_up : own) {
        try {
          first ? end(set_up, first) : run(set_up);
        } catch (...) {
          first = std::current_exception();
        }
      }
      if (first && blocks) std::rethrow_exception(first);
    };
    comm->settings.blocking ? (void)blocking.emplace_back(std::move(job)) : std::thread(std::move(job)).detach();
  }
  run_side_by_side(blocking);
  return blocking.size() == by_comm.size() ? Result::success : Result::in_progress;
}

/// Gives what the group has kept, if this was its outermost end.
std::unique_ptr<Group> close_level() {
  if (depth == 0) throw Error(Result::invalid_usage, "ncclGroupEnd was called outside a group");
  real_depth = std::min(real_depth, --depth);
  return depth == 0 ? std::move(kept) : nullptr;
}

void drop(const Group& dropped, const std::exception_ptr& failure) {
  for (const SetUp& set_up : dropped.set_ups) end(set_up, failure);
}

Result simulate_end(void* estimate) {
  const bool ends_real = real_depth == depth;
  const auto ended = close_level();
  const Result of_real = ends_real ? call_real("ncclGroupSimulateEnd", estimate) : Result::success;
  if (!ended) return of_real;
  const auto refusal = std::make_exception_ptr(Error(Result::invalid_usage, only_real("ncclGroupSimulateEnd")));
  drop(*ended, refusal);
  std::rethrow_exception(refusal);
}

}  // namespace

void start_group() { ++depth; }

Result end_group() {
  const bool ends_real = real_depth == depth;
  const auto ended = close_level();
  Result of_real = Result::success;
  try {
    if (ends_real) of_real = call_real("ncclGroupEnd");
    if (!ended) return of_real;
    if (ended->failure) std::rethrow_exception(ended->failure);
    run(ended->calls);
  } catch (...) {
    if (ended) drop(*ended, std::current_exception());
    throw;
  }
  const Result of_set_ups = run(ended->set_ups);
  return of_set_ups != Result::success ? of_set_ups : of_real;
}

bool in_group() { return depth != 0; }

void fail_group(const std::exception_ptr& failure) noexcept {  // NOLINT(bugprone-exception-escape): only out of memory
  if (in_group() && !group().failure) group().failure = failure;
}

void open_real_groups() {
  for (; real_depth < depth; ++real_depth) call_real("ncclGroupStart");
}

void defer_collective(Comm& comm, std::function<void()> enqueue) {
  group().calls_on(comm).collectives.push_back(std::move(enqueue));
}

void defer_message(Comm& comm, const peerheap_message& message, Stream stream) {
  auto& by_stream = group().calls_on(comm).by_stream;
  // A new batch at each change of stream keeps a pair's messages in the order of the calls.
  if (by_stream.empty() || by_stream.back().first != stream)
    by_stream.emplace_back(stream, std::vector<peerheap_message>{});
  by_stream.back().second.push_back(message);
}

void exchange(const Comm& comm, const std::vector<peerheap_message>& messages, Stream stream) {
  if (!messages.empty()) check(peerheap_request_wait(post(comm, messages, stream).get(), stream));
}

Result submit_set_up(SetUp set_up) {
  set_up.comm->begin_set_up();
  if (set_up.child) set_up.child->begin_set_up();
  if (!in_group() && !set_up.comm->settings.blocking) return run(std::vector{std::move(set_up)});
  in_group() ? group().set_ups.push_back(std::move(set_up)) : run(set_up);
  return Result::success;
}

extern "C" {

Result ncclGroupStart() {
  start_group();
  return Result::success;
}

Result ncclGroupEnd() { return guarded(&end_group); }

Result ncclGroupSimulateEnd(void* estimate) {
  return guarded([&] { return simulate_end(estimate); });
}
}

}  // namespace peerheap_nccl
