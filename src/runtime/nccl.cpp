#include "peerheap/nccl.hpp"

#include <cstring>

#include "base/text.hpp"
#include "memory/nccl.hpp"
#include "runtime/context.hpp"

namespace peerheap {
namespace {

detail::Context& on_nccl_memory(const char* operation, const Communicator& comm) {
  detail::Context& context = detail::context_of(comm);
  context.watchdog().check();
  if (context.windows() == nullptr) {
    throw InvalidArgument(
        text(operation, ": the communicator has ", to_string(comm.memory()), " memory, and needs nccl"), -1, operation);
  }
  return context;
}

}  // namespace

Communicator from_nccl(ncclComm* existing, const CommunicatorOptions& options) {
  if (existing == nullptr) throw InvalidArgument("from_nccl: the NCCL communicator is a null pointer");
  const auto theirs = nccl::Comm::borrow(existing);
  if (options.gpu && options.gpu != theirs->gpu())
    throw InvalidArgument(text("from_nccl: GPU ", *options.gpu, " was named, and the NCCL communicator is on another"));
  CommunicatorOptions settings = options;
  settings.gpu = theirs->gpu();
  if (settings.memory == Memory::automatic) settings.memory = Memory::nccl;
  const nccl::WaitPolicy policy{"init", theirs->rank(), runtime::resolve_timeout(options.timeout)};
  const auto all_gather = [&](std::span<const std::byte> mine, std::span<std::byte> all) {
    for (const std::string& part :
         theirs->all_gather({reinterpret_cast<const char*>(mine.data()), mine.size()}, policy)) {
      std::memcpy(all.data(), part.data(), std::min(part.size(), mine.size()));
      all = all.subspan(mine.size());
    }
  };
  return Communicator::from_all_gather(theirs->rank(), theirs->size(), all_gather, settings);
}

void* nccl_function(const char* name) {
  static const nccl::SharedObject object(nccl::SharedObject::default_file());
  return object.find<void*>(name);
}

ncclComm* nccl_comm(const Communicator& comm) { return on_nccl_memory("nccl_comm", comm).windows()->lend(); }

NcclWindow nccl_window(const Communicator& comm, const void* data) {
  constexpr const char* operation = "nccl_window";
  const auto place = on_nccl_memory(operation, comm).heap().find(operation, "the address", data, 0);
  if (!place)
    throw InvalidArgument(text(operation, ": the address is not in symmetric memory of this communicator"), -1,
                          operation);
  return {place->registration, place->window_offset};
}

void detail::make_nccl_device_comm(Communicator& comm, const void* requirements, int header_version, void* result,
                                   std::size_t bytes) {
  constexpr const char* operation = "nccl_device_comm";
  Context& context = on_nccl_memory(operation, comm);
  context.with_host_group([&](bootstrap::HostGroup& host_group) {
    context.on_all_machines(operation, "", [&] {
      host_group.together(operation, [&] { nccl::library().check_headers(header_version); });
      dynamic_cast<memory::NcclBackend&>(context.backend())
          .make_device_comm(host_group, operation, requirements, result, bytes);
    });
  });
}

}  // namespace peerheap
