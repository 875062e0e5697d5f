#include "peerheap/peer_access.hpp"

#include "base/sizes.hpp"
#include "base/text.hpp"
#include "peer/machine.hpp"
#include "peerheap/errors.hpp"

namespace peerheap {
namespace {

constexpr const char* enabling = "enable_peer_access";

}  // namespace

bool enable_peer_access(int device, int peer) {
  peer::Access& access = peer::Machine::current().access;
  access.check_gpu(enabling, device);
  access.check_gpu(enabling, peer);
  return access.enable(device, peer);
}

bool enable_peer_access(int device, const void* data, std::size_t bytes) {
  peer::Access& access = peer::Machine::current().access;
  access.check_gpu(enabling, device);
  if (bytes > byte_limit) throw InvalidArgument(text(enabling, ": ", bytes, " bytes are over the limit"), -1, enabling);
  return access.enable(enabling, "the range", device, data, bytes);
}

}  // namespace peerheap
