#include "ops/common/invocation.hpp"

#include "base/sizes.hpp"
#include "exec/schedule.hpp"
#include "runtime/call.hpp"

namespace peerheap {

namespace {

[[noreturn]] void refuse_inter_node_peer(const char* operation, int peer) {
  throw InvalidArgument(
      text(operation, ": rank ", peer, " is on another machine, whose memory only collectives and messages reach"),
      peer, operation);
}

}  // namespace

int detail::local_rank_of(const Allocation* allocation, int rank) {
  constexpr const char* operation = "Buffer::peer";
  runtime::check_peer(operation, rank, allocation != nullptr ? allocation->ranks : 0);
  const auto* found = std::ranges::find(allocation->ranks_on_machine, rank);
  if (found == allocation->ranks_on_machine.end()) refuse_inter_node_peer(operation, rank);
  return static_cast<int>(found - allocation->ranks_on_machine.begin());
}

void detail::check_one_machine(const char* operation, bool spans_machines) {
  if (!spans_machines) return;
  throw InvalidArgument(
      text(operation,
           ": the ranks span machines, and kernels reach only their own; split the communicator by machine_of first"),
      -1, operation);
}

void detail::check_slice(std::size_t offset, std::size_t count, std::size_t size) {
  if (offset > size || count > size - offset) {
    throw InvalidArgument(text("Buffer::slice: ", count, " elements from ", offset, " do not fit a buffer of ", size));
  }
}

namespace ops {

int Invocation::local_rank_of(int rank) const {
  const bootstrap::RankMap& rank_map = context_.rank_map();
  runtime::check_peer(name_, rank, rank_map.size());
  if (!rank_map.is_local(rank)) refuse_inter_node_peer(name_, rank);
  entry_.peer = rank;
  return rank_map.local_rank_of(rank);
}

Checked Invocation::check_array(const char* argument, const ConstArrayRef& array) const {
  if (!is_known(array.type())) refuse(argument, " has no valid data type");
  if (array.count() > byte_limit || array.count() * size_of(array.type()) > byte_limit) {
    refuse(argument, " has ", array.count(), " elements of ", to_string(array.type()), ", over the limit of ",
           byte_limit, " bytes");
  }
  const std::size_t bytes = array.count() * size_of(array.type());
  auto* data = const_cast<std::byte*>(static_cast<const std::byte*>(array.data()));
  if (bytes != 0 && !entry_.type) entry_ = {name_, array.count(), array.type(), entry_.peer};
  if (bytes == 0 || arrays_are_ours_) return {data, bytes};
  if (array.data() == nullptr) refuse(argument, " is a null pointer");

  const auto place = context_.heap().find(name_, argument, array.data(), bytes);
  if (!place) {
    context_.executor().check_reachable(name_, argument, data, bytes, stream_);
    return {data, bytes};
  }
  // A peer's copy can be read and written like any memory, but does not name the buffer.
  if (place->owner != context_.rank()) return {place->address, bytes};
  return {place->address, bytes, Call::identify(*place), place->stride};
}

void Invocation::check_same_shape(const char* first_name, const ConstArrayRef& first, const char* second_name,
                                  const ConstArrayRef& second) const {
  if (first.count() != second.count() || first.type() != second.type()) {
    refuse(first_name, " has ", first.count(), " elements of ", to_string(first.type()), ", and ", second_name, " has ",
           second.count(), " of ", to_string(second.type()));
  }
}

void Invocation::check_no_partial_overlap(const void* first, const void* second, std::size_t bytes) const {
  const auto a = reinterpret_cast<std::uintptr_t>(first);
  const auto b = reinterpret_cast<std::uintptr_t>(second);
  if (a != b && (a < b ? b - a : a - b) < bytes) refuse("the two arrays overlap without being the same");
}

void Invocation::connect(const runtime::NetChannel& channel, std::span<const int> peers) const {
  const std::vector<int> unconnected = channel.unconnected(peers);
  if (unconnected.empty()) return;
  if (context_.executor().capture_of(stream_)) {
    refuse("rank ", unconnected.front(), " is on another machine and not yet connected, which cannot be captured; ",
           "make this call once outside the graph");
  }
  context_.with_host_group([&](bootstrap::HostGroup& host_group) { channel.connect(unconnected, host_group, name_); });
}

void Invocation::check_aligned(const char* argument, const void* data, std::size_t alignment) const {
  if (reinterpret_cast<std::uintptr_t>(data) % alignment != 0)
    refuse(argument, " is not aligned to ", alignment, " bytes");
}

std::shared_ptr<exec::Completion> Invocation::launch(exec::Schedule&& schedule) const {
  const bool collective = schedule.ordering() == exec::Ordering::collective;
  std::shared_ptr<exec::Completion> completion;
  record();
  try {
    completion = context_.executor().launch(name_, std::move(schedule), stream_);
  } catch (const InvalidArgument&) {
    throw;  // nothing has been queued
  } catch (const std::exception& error) {
    // Some of its steps may be queued, and a second try would pair its own with the peers' wrong ones.
    if (collective) context_.fail(name_, error.what());
    throw;
  }
  // With work under way, the caller needs its request more than an early error.
  if (!completion) check_if_complete();
  return completion;
}

}  // namespace ops
}  // namespace peerheap
