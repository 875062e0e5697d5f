// A stand-in for libnccl.so.2 that works on host memory, so that all of peerheap's use of NCCL runs without a GPU.
//
// Where NCCL leaves room, it takes the strict side. A send waits for its receive. A group runs in rounds of one send
// and one receive for each peer. A peer that is gone, or a size that differs, shows as an asynchronous error or as
// nothing, and the call stays stuck, like a kernel, until it is revoked. A window has two addresses, and ranks lie 4
// GiB apart. An id serves once, and only while the process that made it lives.
//
// FAKE_NCCL_VERSION sets its version, and FAKE_NCCL_NO_MAPPINGS makes windows register without them. With
// FAKE_NCCL_DIRECTORY its ranks meet there, and so across network namespaces.
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <thread>

#include "base/os/process.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"
#include "bootstrap/join.hpp"
#include "memory/backend.hpp"
#include "memory/heap/offset_allocator.hpp"
#include "nccl/abi.hpp"
#include "nccl/fake_root.hpp"

namespace {

using namespace peerheap;
using bootstrap::Part;
using nccl::Result;

constexpr std::size_t rank_stride = std::size_t{1} << 32;
constexpr std::size_t chunk_bytes = 64 * kib;
constexpr const char* meeting = "NCCL";

/// From one rank to another, in the receiver's memory. The counts only grow.
struct Pipe {
  std::atomic<std::uint64_t> receives;
  std::atomic<std::uint64_t> written;
  std::atomic<std::uint64_t> read;
  std::uint64_t sends;
  std::size_t message_bytes;
  std::byte chunk[chunk_bytes];
};

struct Operation {
  ncclComm* comm;
  int peer;
  std::byte* data;
  std::size_t bytes;
  bool sends;
  bool begun = false;
  bool over = false;
  std::size_t done = 0;
};

struct Block {
  std::shared_ptr<const os::Fd> fd;
  std::size_t bytes;
};

struct Process {
  std::mutex mutex;
  std::map<void*, Block> blocks;
  std::atomic<int> comms = 0;
  std::atomic<int> windows = 0;
  std::atomic<int> meetings = 0;
  std::atomic<int> ids = 0;
  std::atomic<std::size_t> bytes_sent = 0;
  std::atomic<int> start_ms = 0;
  std::atomic<bool> all_fail = false;
};

Process& process() { return os::per_process<Process>(); }

void take_time_to_start() { std::this_thread::sleep_for(os::Duration(process().start_ms)); }

thread_local std::vector<Operation> group;

std::string directory() { return os::env("FAKE_NCCL_DIRECTORY").value_or(os::env("PEERHEAP_SOCKET_DIR").value_or("")); }

os::SocketAddress root_of(const nccl::Id& id) { return {directory(), text("fake-nccl-", id.bytes.data())}; }

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)

struct ncclWindow_vidmem : nccl::WindowOf228 {
  std::size_t offset;
  std::size_t bytes;
  int ranks;
};

struct ncclComm {
  ncclComm() { ++process().comms; }
  ncclComm(const ncclComm&) = delete;
  ncclComm& operator=(const ncclComm&) = delete;
  ~ncclComm() {
    revoked = true;
    if (starting.joinable()) starting.join();
    if (flat != nullptr) munmap(flat, size() * rank_stride);
    --process().comms;
  }

  void open(std::unique_ptr<bootstrap::HostGroup> ranks) {
    host_group = std::move(ranks);
    pipes = memory::make_window(*host_group, meeting, *memory::make_host_backend(), size() * sizeof(Pipe));
    flat = static_cast<std::byte*>(
        mmap(nullptr, size() * rank_stride, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    places.release(0, rank_stride);
  }

  int join(const nccl::Id& id, int rank, int ranks) {
    constexpr std::chrono::minutes long_time(5);
    take_time_to_start();
    const bool is_address = std::strchr(id.bytes.data(), '#') != nullptr;
    if (!is_address && !test::check_in(root_of(id), rank, ranks, revoked)) return Result::remote_error;
    return set_up([&] {
      bootstrap::Job job{text("NCCL ", id.bytes.data()), rank, ranks};
      job.socket_directory = directory();
      open(
          std::make_unique<bootstrap::HostGroup>(bootstrap::connect_ranks(job, "", long_time), rank, ranks, long_time));
      return Result::success;
    });
  }

  [[nodiscard]] std::size_t size() const { return static_cast<std::size_t>(host_group->size()); }
  [[nodiscard]] Pipe& pipe(int from, int to) const { return reinterpret_cast<Pipe*>(pipes.of(to))[from]; }

  /// A set-up call, which revoking ends.
  template <class Work>
  int set_up(Work work) {
    const os::Interruptible revocable([this] { return revoked.load(); });
    try {
      return work();
    } catch (const Error&) {
      return Result::remote_error;
    }
  }

  /// Moves at most a chunk. Returns whether it has.
  bool advance(Operation& it) {
    Pipe& way = it.sends ? pipe(host_group->rank(), it.peer) : pipe(it.peer, host_group->rank());
    if (!it.sends && !std::exchange(it.begun, true)) ++way.receives;
    if (it.sends ? way.receives == way.sends || way.read != way.written : way.read == way.written) return false;
    if (it.sends) way.message_bytes = it.bytes;
    if (way.message_bytes > it.bytes) error = Result::invalid_usage;
    if (way.message_bytes > it.bytes || (it.done == way.message_bytes && it.done != 0)) return false;
    const std::size_t part = std::min(chunk_bytes, way.message_bytes - it.done);
    std::memcpy(it.sends ? way.chunk : it.data + it.done, it.sends ? it.data + it.done : way.chunk, part);
    it.over = (it.done += part) == it.bytes;
    if (it.sends && it.over) ++way.sends;
    ++(it.sends ? way.written : way.read);
    return true;
  }

  void run_round(std::vector<Operation>& round) {
    bootstrap::PeerStatus peer_status;
    os::poll_until([&] {
      bool over = true;
      for (Operation& it : round) {
        while (!it.over && advance(it)) {
        }
        if (!it.over && bootstrap::contains(peer_status.left | peer_status.dead, it.peer)) error = Result::remote_error;
        over = over && it.over;
      }
      peer_status = host_group->peer_status();
      return over || revoked;
    });
  }

  std::unique_ptr<bootstrap::HostGroup> host_group;
  memory::Window pipes;
  std::byte* flat = nullptr;
  heap::OffsetAllocator places;
  std::atomic<bool> revoked = false;
  std::atomic<int> error = Result::success;
  std::thread starting;
};

extern "C" {

void ncclWorksOnHostMemory() {}
int fakeNcclComms() { return process().comms; }
int fakeNcclIds() { return process().ids; }
int fakeNcclWindows() { return process().windows; }
std::size_t fakeNcclBytesSent() { return process().bytes_sent; }
void fakeNcclStartsIn(int milliseconds) { process().start_ms = milliseconds; }
void fakeNcclFailAll(bool fail) { process().all_fail = fail; }
void fakeNcclFail(ncclComm* comm) { comm->error = Result::remote_error; }

int ncclGetVersion(int* version) {
  *version = os::env_integer("FAKE_NCCL_VERSION", 0, INT_MAX).value_or(23007);
  return Result::success;
}

const char* ncclGetErrorString(int result) {
  return result == Result::remote_error ? "remote process exited" : "invalid usage";
}
const char* ncclGetLastError(ncclComm* /*comm*/) { return ""; }

int ncclGetUniqueId(nccl::Id* id) {
  const auto address = os::env("NCCL_COMM_ID");
  *id = {};
  (address ? text(*address, '#', ++process().meetings) : os::random_token())
      .copy(id->bytes.data(), id->bytes.size() - 1);
  if (address) return Result::success;
  auto listening = os::Socket::listen(root_of(*id));
  if (!listening) return Result::invalid_usage;
  ++process().ids;
  std::thread([listener = std::move(*listening)]() mutable {
    test::serve_ranks(std::exchange(listener, {}));
    --process().ids;
  }).detach();
  return Result::success;
}

int ncclCommInitRankConfig(ncclComm** result, int size, nccl::Id id, int rank, nccl::Config* config) {
  // With that variable set, NCCL's rank 0 would listen at the id's address again.
  if (rank == 0 && os::env("NCCL_COMM_ID") && std::strchr(id.bytes.data(), '#') == nullptr)
    return Result::invalid_usage;
  auto comm = std::make_unique<ncclComm>();
  if (config->blocking != 0) {
    const int outcome = comm->join(id, rank, size);
    if (outcome == Result::success) *result = comm.release();
    return outcome;
  }
  comm->error = Result::in_progress;
  comm->starting = std::thread([=, it = comm.get()] { it->error = it->join(id, rank, size); });
  *result = comm.release();
  return Result::in_progress;
}

int ncclCommSplit(ncclComm* comm, int color, int key, ncclComm** child, nccl::Config* /*config*/) {
  if (color < nccl::no_color) return Result::invalid_argument;
  take_time_to_start();
  return comm->set_up([&] {
    auto host_group = comm->host_group->split(color == nccl::no_color ? std::nullopt : std::optional(color), key);
    auto made = host_group ? std::make_unique<ncclComm>() : nullptr;
    if (made) made->open(std::move(host_group));
    *child = made.release();
    return Result::success;
  });
}

int ncclCommCount(ncclComm* comm, int* count) { return *count = comm->host_group->size(), Result::success; }
int ncclCommUserRank(ncclComm* comm, int* rank) { return *rank = comm->host_group->rank(), Result::success; }
int ncclCommCuDevice(ncclComm* /*comm*/, int* /*device*/) { return Result::invalid_usage; }
int ncclCommGetAsyncError(ncclComm* comm, int* error) {
  *error = process().all_fail ? Result::remote_error : comm->error.load();
  return Result::success;
}

int ncclCommRevoke(ncclComm* comm, int /*flags*/) {
  comm->revoked = true;
  comm->host_group->leave();
  return Result::success;
}

int ncclCommAbort(ncclComm* comm) { return delete comm, Result::success; }
int ncclCommDestroy(ncclComm* comm) { return delete comm, Result::success; }

int ncclGroupStart() { return group.clear(), Result::success; }

int ncclSend(const void* data, std::size_t bytes, int /*type*/, int peer, ncclComm* comm, CUstream_st* /*stream*/) {
  process().bytes_sent += bytes;
  group.push_back({comm, peer, static_cast<std::byte*>(const_cast<void*>(data)), bytes, true});
  return bytes != 0 ? Result::success : Result::invalid_argument;
}

int ncclRecv(void* data, std::size_t bytes, int /*type*/, int peer, ncclComm* comm, CUstream_st* /*stream*/) {
  group.push_back({comm, peer, static_cast<std::byte*>(data), bytes, false});
  return bytes != 0 ? Result::success : Result::invalid_argument;
}

int ncclGroupEnd() {
  std::map<std::pair<int, bool>, std::size_t> seen;
  std::map<std::size_t, std::vector<Operation>> rounds;
  for (const Operation& it : std::exchange(group, {})) rounds[seen[{it.peer, it.sends}]++].push_back(it);
  for (auto& [number, round] : rounds) round.front().comm->run_round(round);
  return Result::success;
}

int ncclAllGather(const void* mine, void* all, std::size_t bytes, int /*type*/, ncclComm* comm,
                  CUstream_st* /*stream*/) {
  return comm->set_up([&] {
    auto* next = static_cast<char*>(all);
    for (const Part& part :
         comm->host_group->agree(meeting, [&] { return Part{{static_cast<const char*>(mine), bytes}}; }))
      next += part.bytes.copy(next, bytes);
    return Result::success;
  });
}

int ncclMemAlloc(void** data, std::size_t bytes) {
  try {
    const Block block{std::make_shared<const os::Fd>(memory::make_host_backend()->create(bytes)), bytes};
    *data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, block.fd->get(), 0);
    const std::scoped_lock lock(process().mutex);
    process().blocks[*data] = block;
    return Result::success;
  } catch (const Error&) {
    return Result::invalid_usage;
  }
}

int ncclMemFree(void* data) {
  const std::scoped_lock lock(process().mutex);
  munmap(data, process().blocks.extract(data).mapped().bytes);
  return Result::success;
}

int ncclCommWindowRegister(ncclComm* comm, void* data, std::size_t bytes, ncclWindow_vidmem** window, int /*flags*/) {
  *window = nullptr;
  if (os::env("FAKE_NCCL_NO_MAPPINGS")) return Result::success;
  take_time_to_start();
  return comm->set_up([&] {
    const std::size_t offset = comm->places.take(bytes).value_or(0);
    const auto parts = comm->host_group->agree(meeting, [&] {
      const std::scoped_lock lock(process().mutex);
      return Part{bootstrap::pack(offset, bytes), process().blocks.at(data).fd};
    });
    for (std::byte* place = comm->flat + offset; const Part& part : parts) {
      if (part.bytes != bootstrap::pack(offset, bytes)) return Result::invalid_usage;  // multicast would go astray
      if (mmap(place, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, part.fd->get(), 0) == MAP_FAILED)
        std::abort();
      place += rank_stride;
    }
    const int rank = comm->host_group->rank();
    *window =
        new ncclWindow_vidmem{{nullptr, comm->flat + offset, rank, rank, 1}, offset, bytes, comm->host_group->size()};
    ++process().windows;
    return Result::success;
  });
}

int ncclCommWindowDeregister(ncclComm* comm, ncclWindow_vidmem* window) {
  for (std::size_t rank = 0; rank < comm->size(); ++rank) {
    if (mmap(window->first + (rank * rank_stride), window->bytes, PROT_NONE,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0) == MAP_FAILED)
      std::abort();
  }
  comm->places.release(window->offset, window->bytes);
  delete window;
  --process().windows;
  return Result::success;
}

int ncclGetLsaDevicePointer(ncclWindow_vidmem* window, std::size_t offset, int rank, void** pointer) {
  if (rank >= window->ranks || offset >= window->bytes) return Result::invalid_argument;
  *pointer = window->first + (static_cast<std::size_t>(rank) * rank_stride) + offset;
  return Result::success;
}

/// The requirements are one int, which must not be negative, and the result is that and the rank.
int ncclDevCommCreate(ncclComm* comm, const void* requirements, void* result) {
  const std::array made{*static_cast<const int*>(requirements), comm->host_group->rank()};
  std::memcpy(result, made.data(), sizeof(made));
  return made[0] >= 0 ? Result::success : Result::invalid_argument;
}

int ncclDevCommDestroy(ncclComm* /*comm*/, const void* /*device_comm*/) { return Result::success; }
}

// NOLINTEND(readability-identifier-naming)
