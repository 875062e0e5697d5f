// The calls that move data.
#include "entry.hpp"
#include "operations.hpp"

namespace peerheap_nccl {
namespace {

constexpr std::size_t count_limit = std::size_t{1} << 40;  // so that no offset overflows before peerheap sees it

int blocks_for(const Comm& comm, const CallConfig* config) {
  if (config == nullptr) return comm.settings.max_blocks;
  if (config->magic != Config::initialized) refuse("config was not initialized with NCCL_COLLCONFIG_INITIALIZER");
  if (config->algorithms != nullptr && *config->algorithms != '\0' && config->forces_algorithms != 0)
    throw Error(Result::invalid_usage, only_real("config.algSelection"));
  if (config->size >= sizeof(CallConfig) && config->launch_event != nullptr)
    throw Error(Result::invalid_usage, only_real("config.launchCompletionEvent"));
  return config->most_blocks > 0 ? config->most_blocks : comm.settings.max_blocks;
}

/// What every collective is given.
struct Arguments {
  template <auto method, class... More>
  void submit(Comm& comm, const More&... more) const {
    if (count > count_limit) refuse("count is ", count, ", and can be at most ", count_limit);
    const Operation operation{comm,
                              input,
                              output,
                              count,
                              Type::of(type),
                              stream,
                              {PEERHEAP_ALGORITHM_AUTOMATIC, blocks_for(comm, config), PEERHEAP_ORDER_BY_RANK}};
    submit_collective(comm, [=] { (operation.*method)(more...); });
  }

  const void* input;
  void* output;
  std::size_t count;
  int type;
  Stream stream;
  const CallConfig* config = nullptr;
};

int checked_rank(const Comm& comm, const char* argument, int rank) {
  if (rank < 0 || rank >= comm.size())
    refuse(argument, " is ", rank, ", which is out of range for ", comm.size(), " ranks");
  return rank;
}

// Each gives what Entry runs on a communicator of ours.

template <auto method>
auto plain(const Arguments& arguments) {
  return [=](Comm& comm) { arguments.submit<method>(comm); };
}

template <auto method>
auto rooted(const Arguments& arguments, int root) {
  return [=](Comm& comm) { arguments.submit<method>(comm, checked_rank(comm, "root", root)); };
}

template <auto method, class... Root>
auto reducing(const Arguments& arguments, int op, Root... root) {
  return [=](Comm& comm) {
    arguments.submit<method>(comm, reduction_of(comm, op, arguments.type), checked_rank(comm, "root", root)...);
  };
}

auto message(peerheap_direction direction, const void* data, std::size_t count, int type, int peer, Stream stream) {
  return [=](Comm& comm) {
    peerheap_comm* core = comm.usable_core();
    const peerheap_message it{direction,
                              const_cast<void*>(data),
                              count,
                              Type::of(type).dtype,
                              checked_rank(comm, "peer", peer),
                              program_tag,
                              false,
                              false,
                              nullptr};
    if (in_group()) return defer_message(comm, it, stream);
    check(direction == PEERHEAP_SEND ? peerheap_send(core, data, count, it.dtype, peer, it.tag, stream)
                                     : peerheap_recv(core, it.data, count, it.dtype, peer, it.tag, stream));
  };
}

}  // namespace

extern "C" {

Result ncclAllReduce(const void* in, void* out, std::size_t count, int type, int op, Handle comm, Stream stream) {
  return entry<ncclAllReduce>(__func__, in, out, count, type, op, comm, stream)
      .run(reducing<&Operation::all_reduce>({in, out, count, type, stream}, op));
}

Result ncclAllReduceConfig(const void* in, void* out, std::size_t count, int type, int op, Handle comm, Stream stream,
                           const CallConfig* config) {
  return entry<ncclAllReduceConfig>(__func__, in, out, count, type, op, comm, stream, config)
      .run(reducing<&Operation::all_reduce>({in, out, count, type, stream, config}, op));
}

Result ncclReduce(const void* in, void* out, std::size_t count, int type, int op, int root, Handle comm,
                  Stream stream) {
  return entry<ncclReduce>(__func__, in, out, count, type, op, root, comm, stream)
      .run(reducing<&Operation::reduce>({in, out, count, type, stream}, op, root));
}

Result ncclReduceConfig(const void* in, void* out, std::size_t count, int type, int op, int root, Handle comm,
                        Stream stream, const CallConfig* config) {
  return entry<ncclReduceConfig>(__func__, in, out, count, type, op, root, comm, stream, config)
      .run(reducing<&Operation::reduce>({in, out, count, type, stream, config}, op, root));
}

Result ncclReduceScatter(const void* in, void* out, std::size_t count, int type, int op, Handle comm, Stream stream) {
  return entry<ncclReduceScatter>(__func__, in, out, count, type, op, comm, stream)
      .run(reducing<&Operation::reduce_scatter>({in, out, count, type, stream}, op));
}

Result ncclReduceScatterConfig(const void* in, void* out, std::size_t count, int type, int op, Handle comm,
                               Stream stream, const CallConfig* config) {
  return entry<ncclReduceScatterConfig>(__func__, in, out, count, type, op, comm, stream, config)
      .run(reducing<&Operation::reduce_scatter>({in, out, count, type, stream, config}, op));
}

Result ncclBroadcast(const void* in, void* out, std::size_t count, int type, int root, Handle comm, Stream stream) {
  return entry<ncclBroadcast>(__func__, in, out, count, type, root, comm, stream)
      .run(rooted<&Operation::broadcast>({in, out, count, type, stream}, root));
}

Result ncclBroadcastConfig(const void* in, void* out, std::size_t count, int type, int root, Handle comm, Stream stream,
                           const CallConfig* config) {
  return entry<ncclBroadcastConfig>(__func__, in, out, count, type, root, comm, stream, config)
      .run(rooted<&Operation::broadcast>({in, out, count, type, stream, config}, root));
}

Result ncclAllGather(const void* in, void* out, std::size_t count, int type, Handle comm, Stream stream) {
  return entry<ncclAllGather>(__func__, in, out, count, type, comm, stream)
      .run(plain<&Operation::all_gather>({in, out, count, type, stream}));
}

Result ncclAllGatherConfig(const void* in, void* out, std::size_t count, int type, Handle comm, Stream stream,
                           const CallConfig* config) {
  return entry<ncclAllGatherConfig>(__func__, in, out, count, type, comm, stream, config)
      .run(plain<&Operation::all_gather>({in, out, count, type, stream, config}));
}

Result ncclAlltoAll(const void* in, void* out, std::size_t count, int type, Handle comm, Stream stream) {
  return entry<ncclAlltoAll>(__func__, in, out, count, type, comm, stream)
      .run(plain<&Operation::all_to_all>({in, out, count, type, stream}));
}

Result ncclAlltoAllConfig(const void* in, void* out, std::size_t count, int type, Handle comm, Stream stream,
                          const CallConfig* config) {
  return entry<ncclAlltoAllConfig>(__func__, in, out, count, type, comm, stream, config)
      .run(plain<&Operation::all_to_all>({in, out, count, type, stream, config}));
}

Result ncclGather(const void* in, void* out, std::size_t count, int type, int root, Handle comm, Stream stream) {
  return entry<ncclGather>(__func__, in, out, count, type, root, comm, stream)
      .run(rooted<&Operation::gather>({in, out, count, type, stream}, root));
}

Result ncclGatherConfig(const void* in, void* out, std::size_t count, int type, int root, Handle comm, Stream stream,
                        const CallConfig* config) {
  return entry<ncclGatherConfig>(__func__, in, out, count, type, root, comm, stream, config)
      .run(rooted<&Operation::gather>({in, out, count, type, stream, config}, root));
}

Result ncclScatter(const void* in, void* out, std::size_t count, int type, int root, Handle comm, Stream stream) {
  return entry<ncclScatter>(__func__, in, out, count, type, root, comm, stream)
      .run(rooted<&Operation::scatter>({in, out, count, type, stream}, root));
}

Result ncclScatterConfig(const void* in, void* out, std::size_t count, int type, int root, Handle comm, Stream stream,
                         const CallConfig* config) {
  return entry<ncclScatterConfig>(__func__, in, out, count, type, root, comm, stream, config)
      .run(rooted<&Operation::scatter>({in, out, count, type, stream, config}, root));
}

Result ncclBcast(void* data, std::size_t count, int type, int root, Handle comm, Stream stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

Result ncclSend(const void* data, std::size_t count, int type, int peer, Handle comm, Stream stream) {
  return entry<ncclSend>(__func__, data, count, type, peer, comm, stream)
      .run(message(PEERHEAP_SEND, data, count, type, peer, stream));
}

Result ncclRecv(void* data, std::size_t count, int type, int peer, Handle comm, Stream stream) {
  return entry<ncclRecv>(__func__, data, count, type, peer, comm, stream)
      .run(message(PEERHEAP_RECV, data, count, type, peer, stream));
}
}

}  // namespace peerheap_nccl
