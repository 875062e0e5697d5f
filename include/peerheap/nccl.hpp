// peerheap beside NCCL. This header needs none of NCCL's.
//
// On `Memory::nccl`, a machine's ranks have a NCCL communicator, which peerheap owns. All symmetric memory is
// registered with it as windows, for its symmetric kernels. If the ranks span machines, it has only those of this
// rank's.
#pragma once

#include <cstddef>

#include "peerheap/communicator.hpp"

// NOLINTBEGIN(readability-identifier-naming)
struct ncclComm;
struct ncclDevComm;
struct ncclDevCommRequirements;
struct ncclWindow_vidmem;
// NOLINTEND(readability-identifier-naming)

namespace peerheap {
namespace detail {
void make_nccl_device_comm(Communicator& comm, const void* requirements, int header_version, void* result,
                           std::size_t bytes);
}

/// Joins the ranks of your ncclComm_t, on its GPUs. Collective. The default memory is `nccl`.
///
/// It runs all-gathers on `existing`, so nothing else may use that meanwhile. It does not need it afterwards.
Communicator from_nccl(ncclComm* existing, const CommunicatorOptions& options = {});

/// For NCCL's own calls. It is valid until `comm` is closed; do not destroy it. If `comm` fails, it is revoked.
/// Like the calls below, this throws InvalidArgument unless the memory is `nccl`.
ncclComm* nccl_comm(const Communicator& comm);

/// A function of the NCCL that peerheap uses, such as "ncclAllReduce". That is never peerheap's drop-in libnccl.so.2.
/// Throws Error if NCCL cannot be loaded, or has no such function.
void* nccl_function(const char* name);

/// What NCCL's device API takes in place of a pointer.
struct NcclWindow {
  ncclWindow_vidmem* window;
  std::size_t offset;
};

/// For any address in symmetric memory. Both are the same on all ranks. Local.
NcclWindow nccl_window(const Communicator& comm, const void* data);

/// ncclDevCommCreate on `nccl_comm`. Collective; fails on all ranks or none. It is valid until `comm` is closed.
///
/// Pass NCCL_VERSION_CODE as `header_version`. The structs differ between releases, so this throws InvalidArgument if
/// the library that has been loaded would misread yours.
template <class DevComm = ncclDevComm>
DevComm nccl_device_comm(Communicator& comm, const ncclDevCommRequirements& requirements, int header_version) {
  DevComm result{};
  detail::make_nccl_device_comm(comm, &requirements, header_version, &result, sizeof(result));
  return result;
}

}  // namespace peerheap
