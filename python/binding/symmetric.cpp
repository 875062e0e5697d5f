// What peerheap/torch/_symmetric_memory.py needs of a communicator. It has addresses, and no arrays.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "operation.hpp"
#include "ops/one_sided/signal_pad.hpp"

namespace peerheap::python {
namespace {

using namespace nb::literals;

/// Makes a block symmetric. Gives each rank's `data`, and an owner of them for `peerheap_let_go`.
std::pair<std::vector<std::uintptr_t>, std::uintptr_t> share_block(Rank& rank, std::uintptr_t data, std::size_t bytes) {
  std::vector<std::uintptr_t> copies;
  auto owner = std::make_unique<std::shared_ptr<const void>>();
  rank.use("rendezvous", [&](Communicator& comm) {
    detail::check_one_machine("rendezvous", comm.machines() > 1);
    detail::Context& context = detail::context_of(comm);
    const auto* start = reinterpret_cast<const void*>(data);
    context.rendezvous(start, bytes);
    const heap::Location place = context.heap()
                                     .find("rendezvous", "the tensor", start, bytes, owner.get())
                                     .value();  // NOLINT(bugprone-unchecked-optional-access)
    for (int peer = 0; peer < comm.size(); ++peer) {
      const std::ptrdiff_t distance = (peer - comm.rank()) * static_cast<std::ptrdiff_t>(place.stride);
      copies.push_back(distance == 0 ? data : reinterpret_cast<std::uintptr_t>(place.address + distance));
    }
  });
  return {copies, reinterpret_cast<std::uintptr_t>(owner.release())};
}

void signal_pad(Rank& rank, std::uint8_t action, std::uintptr_t pad, std::size_t pad_bytes, int peer, int channel,
                std::int64_t timeout_ms, Stream stream) {
  const std::span words(reinterpret_cast<std::uint32_t*>(pad), pad_bytes / sizeof(std::uint32_t));
  Operation(runtime::pad_action_name(action), rank, stream)
      .run(&ops::signal_pad, static_cast<kernel::PadAction>(action), words, peer, channel, os::Duration(timeout_ms));
}

}  // namespace

void bind_symmetric(RankClass& rank) {
  rank.def("share_block", &share_block, "data"_a, "bytes"_a)
      .def("signal_pad", &signal_pad, "action"_a, "pad"_a, "pad_bytes"_a, "peer"_a, "channel"_a, "timeout_ms"_a,
           "stream"_a.none());
}

}  // namespace peerheap::python
