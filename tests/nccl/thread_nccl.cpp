// A stand-in for libnccl.so.2 for a thousand ranks that are threads of one process, which fake_nccl.cpp's sockets and
// shared memory cannot hold. It counts what each rank asks of it, and has no windows and no failures.
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/os/process.hpp"
#include "nccl/abi.hpp"
#include "nccl/thread_nccl.hpp"

namespace {

using namespace peerheap;
using nccl::Result;

struct Inbox {
  std::mutex mutex;
  std::condition_variable filled;
  std::map<int, std::deque<std::string>> messages;  // by sender
};

/// What a communicator's ranks share.
struct Group {
  explicit Group(int size) : inboxes(static_cast<std::size_t>(size)) {}

  /// Each rank's bytes, one after another.
  std::shared_ptr<const std::string> gather(int rank, std::string_view mine) {
    std::unique_lock lock(mutex);
    if (arrived == 0) filling = std::make_shared<std::string>(mine.size() * inboxes.size(), '\0');
    const auto all = filling;
    mine.copy(all->data() + (mine.size() * static_cast<unsigned>(rank)), mine.size());
    if (++arrived == inboxes.size()) {
      arrived = 0;
      filling = nullptr;
      complete.notify_all();
    }
    complete.wait(lock, [&] { return filling != all; });
    return all;
  }

  std::vector<Inbox> inboxes;
  std::mutex mutex;
  std::condition_variable complete;
  std::shared_ptr<std::string> filling;
  std::size_t arrived = 0;
};

struct Process {
  std::mutex mutex;
  std::map<std::string, std::weak_ptr<Group>> groups;
  std::map<int, test::NcclUse> uses;  // by the rank in the job
};

Process& process() { return os::per_process<Process>(); }

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)

struct ncclComm {
  ncclComm(std::string id, int own_rank, int size, int own_name)
      : name(std::move(id)), rank(own_rank), job_rank(own_name) {
    const std::scoped_lock lock(process().mutex);
    group = process().groups[name].lock();
    if (!group) process().groups[name] = group = std::make_shared<Group>(size);
  }

  std::string name;
  int rank;
  int job_rank;
  int splits = 0;
  std::set<int> peers;
  std::shared_ptr<Group> group;
};

namespace {

struct Receive {
  ncclComm* comm;
  int peer;
  void* data;
  std::size_t bytes;
};

thread_local std::vector<Receive> receives;
thread_local const ncclComm* sender = nullptr;

}  // namespace

extern "C" {

void ncclWorksOnHostMemory() {}

void threadNcclUse(int rank, test::NcclUse* use) {
  const std::scoped_lock lock(process().mutex);
  *use = process().uses[rank];
}

int ncclGetVersion(int* version) { return *version = nccl::oldest_version, Result::success; }
const char* ncclGetErrorString(int /*result*/) { return "invalid usage"; }
const char* ncclGetLastError(ncclComm* /*comm*/) { return ""; }

int ncclGetUniqueId(nccl::Id* id) {
  *id = {};
  os::random_token().copy(id->bytes.data(), id->bytes.size() - 1);
  return Result::success;
}

int ncclCommInitRankConfig(ncclComm** comm, int size, nccl::Id id, int rank, nccl::Config* /*config*/) {
  *comm = new ncclComm(id.bytes.data(), rank, size, rank);
  return Result::success;
}

int ncclCommSplit(ncclComm* comm, int color, int key, ncclComm** child, nccl::Config* /*config*/) {
  const std::array mine{color, key};
  const auto all = comm->group->gather(comm->rank, {reinterpret_cast<const char*>(mine.data()), sizeof(mine)});
  int size = 0;
  int rank = 0;
  for (int peer = 0; peer < std::ssize(comm->group->inboxes); ++peer) {
    std::array<int, 2> theirs{};
    std::memcpy(theirs.data(), all->data() + (static_cast<unsigned>(peer) * sizeof(theirs)), sizeof(theirs));
    if (theirs[0] != color) continue;
    ++size;
    rank += std::pair(theirs[1], peer) < std::pair(key, comm->rank) ? 1 : 0;
  }
  const std::string name = comm->name + '/' + std::to_string(++comm->splits) + '/' + std::to_string(color);
  *child = color == nccl::no_color ? nullptr : new ncclComm(name, rank, size, comm->job_rank);
  return Result::success;
}

int ncclCommCount(ncclComm* comm, int* count) {
  return *count = static_cast<int>(comm->group->inboxes.size()), Result::success;
}
int ncclCommUserRank(ncclComm* comm, int* rank) { return *rank = comm->rank, Result::success; }
int ncclCommGetAsyncError(ncclComm* /*comm*/, int* error) { return *error = Result::success; }
int ncclCommRevoke(ncclComm* /*comm*/, int /*flags*/) { return Result::success; }
int ncclCommAbort(ncclComm* comm) { return delete comm, Result::success; }
int ncclCommDestroy(ncclComm* comm) { return delete comm, Result::success; }

int ncclAllGather(const void* mine, void* all, std::size_t bytes, int /*type*/, ncclComm* comm,
                  CUstream_st* /*stream*/) {
  const auto gathered = comm->group->gather(comm->rank, {static_cast<const char*>(mine), bytes});
  gathered->copy(static_cast<char*>(all), gathered->size());
  return Result::success;
}

int ncclGroupStart() { return receives.clear(), sender = nullptr, Result::success; }

int ncclSend(const void* data, std::size_t bytes, int /*type*/, int peer, ncclComm* comm, CUstream_st* /*stream*/) {
  {
    const std::scoped_lock lock(process().mutex);
    test::NcclUse& use = process().uses[comm->job_rank];
    use.connections += comm->peers.insert(peer).second ? 1 : 0;
    use.crossings += std::exchange(sender, comm) == nullptr ? 1 : 0;
    use.messages += 1;
    use.bytes += bytes;
  }
  Inbox& inbox = comm->group->inboxes.at(static_cast<std::size_t>(peer));
  const std::scoped_lock lock(inbox.mutex);
  inbox.messages[comm->rank].emplace_back(static_cast<const char*>(data), bytes);
  inbox.filled.notify_all();
  return Result::success;
}

int ncclRecv(void* data, std::size_t bytes, int /*type*/, int peer, ncclComm* comm, CUstream_st* /*stream*/) {
  receives.push_back({comm, peer, data, bytes});
  return Result::success;
}

int ncclGroupEnd() {
  for (const Receive& receive : receives) {
    Inbox& inbox = receive.comm->group->inboxes.at(static_cast<std::size_t>(receive.comm->rank));
    std::unique_lock lock(inbox.mutex);
    inbox.filled.wait(lock, [&] { return inbox.messages.contains(receive.peer); });
    auto& queue = inbox.messages[receive.peer];
    if (queue.front().size() != receive.bytes) std::abort();
    queue.front().copy(static_cast<char*>(receive.data), receive.bytes);
    queue.pop_front();
    if (queue.empty()) inbox.messages.erase(receive.peer);
  }
  return Result::success;
}

// The loader looks for these, and nothing here calls them.
int ncclCommCuDevice() { return Result::invalid_usage; }
int ncclMemAlloc() { return Result::invalid_usage; }
int ncclMemFree() { return Result::invalid_usage; }
int ncclCommWindowRegister() { return Result::invalid_usage; }
int ncclCommWindowDeregister() { return Result::invalid_usage; }
int ncclDevCommCreate() { return Result::invalid_usage; }
int ncclDevCommDestroy() { return Result::invalid_usage; }
}

// NOLINTEND(readability-identifier-naming)
