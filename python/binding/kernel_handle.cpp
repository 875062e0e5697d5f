// What peerheap.triton needs to know of the words in peerheap/device/detail/state.hpp, so that it repeats no number.
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <cstddef>

#include "rank.hpp"
#include "view.hpp"

namespace peerheap::python {
namespace {

using namespace device::detail;
using Numbers = std::map<std::string, std::uint64_t>;

// Triton writes a fault's reason and peer as one word.
static_assert(offsetof(Fault, reason) == 0 && offsetof(Fault, peer) == 4 && offsetof(Fault, sequence) == sizeof(Word));

/// Offsets count words.
Numbers constants() {
  const auto word = [](std::size_t offset) { return offset / sizeof(Word); };
  const auto number = [](auto value) { return static_cast<std::uint64_t>(value); };
  return {{"channels", channel_limit},
          {"abort", word(offsetof(Status, abort))},
          {"left", word(offsetof(Status, left))},
          {"timeout_ns", word(offsetof(Status, timeout_ns))},
          {"fault_posted", word(offsetof(Status, fault_posted))},
          {"fault", word(offsetof(Status, fault))},
          {"fault_sequence", word(offsetof(Status, fault) + offsetof(Fault, sequence))},
          {"fault_call", word(offsetof(Status, fault) + offsetof(Fault, mine))},
          {"waits", word(offsetof(Status, waits))},
          {"failed", word(offsetof(Counters, failed))},
          {"sent", word(offsetof(Counters, sent))},
          {"taken", word(offsetof(Counters, taken))},
          {"last_timeout_ns", word(offsetof(Counters, timeout_ns))},
          {"status_read_at", word(offsetof(Counters, status_read_at))},
          {"tick_bits", tick_bits},
          {"count", word(offsetof(Signals, count))},
          {"failed_peers", word(offsetof(Signals, failed_peers))},
          {"failed_peer_stride", word(sizeof(Signals::FailedPeer))},
          {"failed_peer_copies", Signals::failed_peer_copies},
          {"signal", pack_call(device::detail::Operation::signal).word[0]},
          {"wait_signal", pack_call(device::detail::Operation::wait_signal).word[0]},
          {"wait_value", pack_call(device::detail::Operation::wait_value).word[0]},
          {"one_channel", pack_call(device::detail::Operation::none, 1).word[0]},
          {"aborted", number(Reason::aborted)},
          {"timeout", number(Reason::timeout)},
          {"peer_left", number(Reason::peer_left)},
          {"bad_peer", number(Reason::bad_peer)},
          {"bad_channel", number(Reason::bad_channel)}};
}

/// The handle's fields, and an owner of the memory that they point to.
std::pair<Numbers, nb::capsule> handle_of(const Rank& rank) {
  const auto comm = rank.open("device_view");
  const Handle handle = device::detail::handle_of(comm->device_view());
  const auto address = [](const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); };
  return {Numbers{{"first", address(handle.first)},
                  {"counters", address(handle.counters)},
                  {"status", address(handle.status)},
                  {"stride", handle.stride},
                  {"poll_pause_ns", handle.poll_pause_ns},
                  {"rank", handle.rank},
                  {"size", handle.size}},
          keeper(detail::context_of(*comm).keep_handle_valid())};
}

}  // namespace

void bind_kernel_handle(nb::module_& module, RankClass& rank) {
  module.def("kernel_constants", &constants);
  rank.def("kernel_handle", &handle_of);
}

}  // namespace peerheap::python
