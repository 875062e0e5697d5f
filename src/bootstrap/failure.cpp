#include "bootstrap/failure.hpp"

#include <new>

#include "bootstrap/bytes.hpp"
#include "bootstrap/waits.hpp"

peerheap::InvalidArgument::InvalidArgument(const std::string& message, int rank, const std::string& operation,
                                           std::uint64_t sequence)
    : Error(message, rank, operation, sequence) {
  bootstrap::note_refusal(message);
}

namespace peerheap::bootstrap {
namespace {

Failure::Kind kind_of(const Error& error) {
  if (dynamic_cast<const Timeout*>(&error) != nullptr) return Failure::Kind::timeout;
  if (dynamic_cast<const PeerLost*>(&error) != nullptr) return Failure::Kind::peer_lost;
  if (dynamic_cast<const Mismatch*>(&error) != nullptr) return Failure::Kind::mismatch;
  if (dynamic_cast<const InvalidArgument*>(&error) != nullptr) return Failure::Kind::invalid_argument;
  if (dynamic_cast<const OutOfMemory*>(&error) != nullptr) return Failure::Kind::out_of_memory;
  return Failure::Kind::other;
}

}  // namespace

Failure Failure::of(const Error& error) {
  return {kind_of(error), error.what(), error.rank(), error.operation(), error.sequence()};
}

Failure Failure::current() {
  try {
    throw;
  } catch (const Error& error) {
    return of(error);
  } catch (const std::bad_alloc&) {
    return {Kind::out_of_memory, "out of host memory"};
  } catch (const std::exception& error) {
    return {Kind::other, error.what()};
  }
}

std::string Failure::encode() const {
  return pack(kind, message.substr(0, 4096), rank, operation, sequence, awaits_cause);
}

Failure Failure::decode(std::string_view bytes) {
  Reader in(bytes);
  return {in.get<Kind>(),        in.get<std::string>(),   in.get<int>(),
          in.get<std::string>(), in.get<std::uint64_t>(), in.get<bool>()};
}

void Failure::raise() const {
  switch (kind) {
    case Kind::timeout: throw Timeout(message, rank, operation, sequence);
    case Kind::peer_lost: throw PeerLost(message, rank, operation, sequence);
    case Kind::mismatch: throw Mismatch(message, rank, operation, sequence);
    case Kind::invalid_argument: throw InvalidArgument(message, rank, operation, sequence);
    case Kind::out_of_memory: throw OutOfMemory(message, rank, operation, sequence);
    default: throw Error(message, rank, operation, sequence);
  }
}

}  // namespace peerheap::bootstrap
