#include "peer/access.hpp"

#include "base/text.hpp"
#include "peer/probe.hpp"
#include "peerheap/errors.hpp"

namespace peerheap::peer {

void Access::check_gpu(const char* operation, int gpu) const {
  if (gpu < 0 || gpu >= count_)
    throw InvalidArgument(text(operation, ": there is no GPU ", gpu, "; this process sees ", count_), -1, operation);
}

void Access::refuse_range(const char* operation, const char* argument, std::size_t mapped, std::size_t bytes) {
  throw InvalidArgument(
      mapped == 0 ? text(operation, ": ", argument, " has been freed, or is ordinary host memory")
                  : text(operation, ": ", argument, " runs ", bytes - mapped, " bytes past the end of its allocation"),
      -1, operation);
}

bool Access::link_works(int gpu, int peer) {
  if (gpu == peer) return true;
  auto& state =
      links_[(static_cast<std::size_t>(gpu) * static_cast<std::size_t>(count_)) + static_cast<std::size_t>(peer)];
  if (state == State::untried) {
    const std::scoped_lock lock(mutex_);
    if (state == State::untried) state = try_link(gpu, peer) ? State::works : State::fails;
  }
  return state == State::works;
}

bool Access::try_link(int gpu, int peer) {
  if (driver_.reach(gpu, peer) == Reach::none) return false;
  Probe here(driver_, gpu);
  Probe there(driver_, peer);
  const auto word = driver_.allocate(peer, peer, sizeof(Probe::Token));
  const Grant outcome = driver_.grant_allocations(gpu, peer);
  if (outcome == Grant::refused) return false;
  const Probe::Token token = Probe::new_token();
  here.write_by_kernel({word.get()}, token);
  if (there.read(word.get(), 1).front() == token && here.read_by_kernel({word.get()}).front() == token) return true;
  // Left enabled, it would take CUDA's own copies, which otherwise go through the host.
  if (outcome == Grant::made) driver_.revoke_allocations(gpu, peer);
  return false;
}

void Access::grant(int gpu, const Mapping& mapping) {
  if (driver_.is_granted(gpu, mapping)) return;
  const std::scoped_lock lock(mutex_);
  driver_.grant(gpu, mapping);
}

bool Access::enable(int gpu, int peer) {
  if (!link_works(gpu, peer)) return false;
  if (gpu == peer) return true;
  for (void* pool : driver_.pools_of(peer)) grant(gpu, {.kind = Mapping::Kind::pooled, .gpu = peer, .pool = pool});
  return true;
}

bool Access::enable(const char* operation, const char* argument, int gpu, const void* data, std::size_t bytes) {
  bool reached = true;
  for_each_mapping(operation, argument, data, bytes, [&](const Mapping& mapping) {
    if (mapping.kind == Mapping::Kind::everywhere) return;
    // Memory that another process has shared may lie on a GPU that this one cannot see.
    if (mapping.gpu != cpu_device && (mapping.gpu < 0 || mapping.gpu >= count_)) {
      reached = reached && driver_.is_granted(gpu, mapping);
      return;
    }
    reached = reached && (mapping.gpu == cpu_device || link_works(gpu, mapping.gpu));
    if (reached && mapping.kind != Mapping::Kind::allocation) grant(gpu, mapping);
  });
  return reached;
}

}  // namespace peerheap::peer
