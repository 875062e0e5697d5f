#include "base/os/interrupt.hpp"
#include "base/text.hpp"
#include "capi/call.hpp"
#include "peerheap/version.hpp"

namespace peerheap::capi {
namespace {

std::optional<std::chrono::milliseconds> timeout_of(std::int64_t milliseconds) {
  return milliseconds != 0 ? std::optional(std::chrono::milliseconds(milliseconds)) : std::nullopt;
}

CommunicatorOptions options_of(const peerheap_comm_options* given) {
  const peerheap_comm_options in = or_default(given);
  CommunicatorOptions options{.timeout = timeout_of(in.timeout_ms),
                              .memory = enum_of<Memory>(in.memory),
                              .max_blocks = in.max_blocks,
                              .workspace_bytes = in.workspace_bytes,
                              .dependent_launch = !in.no_dependent_launch,
                              .tolerate_exits = in.tolerate_exits};
  if (in.gpu != 0 && !in.has_gpu) throw InvalidArgument("the options set gpu, and not has_gpu");
  if (in.has_gpu) options.gpu = in.gpu;
  if (in.host_id != nullptr) options.host_id = in.host_id;
  if (in.on_error != nullptr) {
    options.on_error = [handler = in.on_error, user = in.user](const Error& error) {
      const peerheap_error view = view_of(error);
      handler(&view, user);
    };
  }
  if (in.on_warning != nullptr) {
    options.on_warning = [handler = in.on_warning, user = in.user](const std::string& message) {
      handler(message.c_str(), user);
    };
  }
  return options;
}

}  // namespace

extern "C" {

int peerheap_api_version() { return PEERHEAP_API_VERSION; }
const char* peerheap_version() { return version(); }

peerheap_status peerheap_comm_from_env(const peerheap_comm_options* options, peerheap_comm** comm) {
  return Call(__func__).give(comm, [&] { return new peerheap_comm{Communicator::from_env(options_of(options))}; });
}

peerheap_status peerheap_comm_from_all_gather(int rank, int size, peerheap_all_gather_callback all_gather, void* user,
                                              const peerheap_comm_options* options, peerheap_comm** comm) {
  const Call call(__func__);
  return call.give(comm, [&] {
    const auto gather = [callback = &call.need(all_gather, "all_gather"), user](std::span<const std::byte> mine,
                                                                                std::span<std::byte> all) {
      if (const int code = callback(mine.data(), all.data(), mine.size(), user); code != 0)
        throw Error(text("the all-gather that was given to join the ranks returned ", code), -1, "init");
    };
    return new peerheap_comm{Communicator::from_all_gather(rank, size, gather, options_of(options))};
  });
}

peerheap_status peerheap_comm_from_threads(const peerheap_thread_ranks* ranks, int rank,
                                           const peerheap_comm_options* options, peerheap_comm** comm) {
  const Call call(__func__);
  return call.give(comm, [&] {
    return new peerheap_comm{Communicator::from_threads(call.need(ranks, "ranks").ranks, rank, options_of(options))};
  });
}

peerheap_status peerheap_comm_from_name(const char* name, int rank, int size, bool (*give_up)(void* user), void* user,
                                        const peerheap_comm_options* options, peerheap_comm** comm) {
  const Call call(__func__);
  return call.give(comm, [&] {
    auto made = Communicator::from_name(&call.need(name, "name"), rank, size, options_of(options),
                                        [&] { return give_up != nullptr && give_up(user); });
    return made ? new peerheap_comm{std::move(*made)} : nullptr;
  });
}

peerheap_status peerheap_thread_ranks_create(int size, peerheap_thread_ranks** ranks) {
  return Call(__func__).give(ranks, [&] { return new peerheap_thread_ranks{ThreadRanks(size)}; });
}

void peerheap_thread_ranks_destroy(peerheap_thread_ranks* ranks) { delete ranks; }

peerheap_status peerheap_comm_get_info(const peerheap_comm* comm, peerheap_comm_info* info) {
  const Call call(__func__);
  return call.give(info, [&] {
    const Communicator& it = call.communicator(comm);
    return peerheap_comm_info{it.rank(), it.size(), it.machines(), it.gpu().value_or(-1),
                              static_cast<int>(it.memory())};
  });
}

peerheap_status peerheap_comm_machine_of(const peerheap_comm* comm, int rank, int* machine) {
  const Call call(__func__);
  return call.give(machine, [&] { return call.communicator(comm).machine_of(rank); });
}

peerheap_status peerheap_comm_split(peerheap_comm* comm, int color, int key, peerheap_comm** child) {
  const Call call(__func__);
  return call.give(child, [&] {
    auto made = call.communicator(comm).split(color >= 0 ? std::optional(color) : std::nullopt, key);
    return made ? new peerheap_comm{std::move(*made)} : nullptr;
  });
}

peerheap_status peerheap_comm_shrink(peerheap_comm* comm, int64_t timeout_ms, peerheap_comm** survivors) {
  const Call call(__func__);
  return call.give(survivors,
                   [&] { return new peerheap_comm{call.communicator(comm).shrink(timeout_of(timeout_ms))}; });
}

peerheap_status peerheap_comm_synchronize(peerheap_comm* comm, peerheap_stream stream) {
  const Call call(__func__);
  return call.run([&] { call.communicator(comm).synchronize(stream_of(stream)); });
}

peerheap_status peerheap_comm_synchronize_all(peerheap_comm* comm) {
  const Call call(__func__);
  return call.run([&] { call.communicator(comm).synchronize(); });
}

peerheap_status peerheap_comm_check(const peerheap_comm* comm) {
  const Call call(__func__);
  return call.run([&] { call.communicator(comm).check(); });
}

peerheap_status peerheap_comm_set_timeout(peerheap_comm* comm, int64_t timeout_ms) {
  const Call call(__func__);
  return call.run([&] { call.communicator(comm).set_timeout(std::chrono::milliseconds(timeout_ms)); });
}

peerheap_status peerheap_comm_abort(peerheap_comm* comm) {
  const Call call(__func__);
  return call.run([&] { call.communicator(comm).abort(); });
}

peerheap_status peerheap_comm_close(peerheap_comm* comm) {
  const Call call(__func__);
  return call.run([&] { call.communicator(comm).close(); });
}

void peerheap_comm_destroy(peerheap_comm* comm) { delete comm; }

peerheap_status peerheap_run_interruptibly(peerheap_status (*body)(void* user), bool (*should_stop)(void* user),
                                           void* user) {
  const Call call(__func__);
  peerheap_status of_body = PEERHEAP_SUCCESS;
  const peerheap_status own = call.run([&] {
    const os::Interruptible scope([ask = &call.need(should_stop, "should_stop"), user] { return ask(user); });
    of_body = call.need(body, "body")(user);
  });
  return own != PEERHEAP_SUCCESS ? own : of_body;
}

peerheap_status peerheap_buffer_create(peerheap_comm* comm, size_t bytes, peerheap_buffer** buffer) {
  const Call call(__func__);
  return call.give(buffer, [&] { return new peerheap_buffer{call.communicator(comm).allocate<std::byte>(bytes)}; });
}

void* peerheap_buffer_data(const peerheap_buffer* buffer) { return buffer != nullptr ? buffer->bytes.data() : nullptr; }
size_t peerheap_buffer_size(const peerheap_buffer* buffer) { return buffer != nullptr ? buffer->bytes.size() : 0; }

peerheap_status peerheap_buffer_peer(const peerheap_buffer* buffer, int rank, void** data) {
  const Call call(__func__);
  return call.give(data, [&] { return call.need(buffer, "buffer").bytes.peer(rank); });
}

void peerheap_buffer_destroy(peerheap_buffer* buffer) { delete buffer; }
}

}  // namespace peerheap::capi
