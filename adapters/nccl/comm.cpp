#include "comm.hpp"

#include <charconv>
#include <unordered_map>

#include "group.hpp"

namespace peerheap_nccl {
namespace {

struct Registry {
  std::mutex mutex;
  std::unordered_map<Handle, std::shared_ptr<Comm>> comms;
  std::uintptr_t made = 0;
};

}  // namespace

Settings Settings::with(const Config* config) const {
  Settings changed = *this;
  if (config != nullptr) {
    if (config->magic != Config::initialized) refuse("config was not initialized with NCCL_CONFIG_INITIALIZER");
    if (config->blocking != Config::undefined) {
      if (config->blocking != 0 && config->blocking != 1)
        refuse("config.blocking is ", config->blocking, ", not 0 or 1");
      changed.blocking = config->blocking == 1;
    }
    const bool has_blocks = config->size >= offsetof(Config, network);
    if (has_blocks && config->most_blocks != Config::undefined) {
      if (config->most_blocks <= 0) refuse("config.maxCTAs is ", config->most_blocks, ", and must be positive");
      changed.max_blocks = config->most_blocks;
    }
  }
  if (const auto setting = variable("NCCL_COMM_BLOCKING"); setting == "0" || setting == "1")
    changed.blocking = setting == "1";
  const std::string_view cap = variable("NCCL_MAX_CTAS");
  if (int blocks = 0; std::from_chars(cap.begin(), cap.end(), blocks).ec == std::errc() && blocks > 0)
    changed.max_blocks = blocks;
  return changed;
}

std::shared_ptr<Comm> Comm::make(int gpu, Settings settings) {
  auto& registry = immortal<Registry>();
  const std::scoped_lock lock(registry.mutex);
  auto* const handle = handle_for<Handle>(++registry.made);
  return registry.comms[handle] = std::make_shared<Comm>(handle, gpu, settings);
}

std::shared_ptr<Comm> Comm::find(Handle handle) {
  auto& registry = immortal<Registry>();
  const std::scoped_lock lock(registry.mutex);
  const auto found = registry.comms.find(handle);
  if (found == registry.comms.end()) refuse(handle == nullptr ? "comm is NULL" : "the communicator has been destroyed");
  return found->second;
}

bool Comm::forget() {
  auto& registry = immortal<Registry>();
  const std::scoped_lock lock(registry.mutex);
  return registry.comms.erase(handle) != 0;
}

void Comm::serve_with(peerheap_comm* core, std::uint64_t name, const char* why) {
  (void)peerheap_comm_get_info(core, &info_);
  name_ = name;
  inform(text("rank ", info_.rank, " of ", info_.size, " runs on peerheap ", peerheap_version(), ", since ", why));
  core_ = core;
}

peerheap_comm* Comm::core() const {
  if (peerheap_comm* made = core_) return made;
  throw_if_set_up_failed();
  refuse("the communicator is still being set up; wait until ncclCommGetAsyncError gives ncclSuccess");
}

void Comm::check_ready() const {
  if (!settings.blocking && is_setting_up() && !in_group())
    refuse("the communicator's last call is still in progress; wait until ncclCommGetAsyncError gives ncclSuccess");
}

peerheap_comm* Comm::usable_core() const {
  check_ready();
  if (revoked || finalized)
    throw Error(Result::invalid_usage, text("the communicator has been ", revoked ? "revoked" : "finalized"));
  return core();
}

void Comm::end_set_up(const std::exception_ptr& failure) {
  if (const std::scoped_lock lock(mutex); failure && !has_failed_) {
    failure_ = failure;
    has_failed_ = true;
  }
  --set_ups_;
}

void Comm::throw_if_set_up_failed() const {
  if (has_failed_) std::rethrow_exception(failure_);
}

void run_interruptibly(const std::function<void()>& work, const std::function<bool()>& should_stop) {
  struct Call {
    const std::function<void()>& work;
    const std::function<bool()>& should_stop;
    std::exception_ptr failure;
  } call{work, should_stop, nullptr};
  const auto body = [](void* user) -> peerheap_status {
    auto& it = *static_cast<Call*>(user);
    try {
      it.work();
    } catch (...) {
      it.failure = std::current_exception();
    }
    return PEERHEAP_SUCCESS;
  };
  check(peerheap_run_interruptibly(body, [](void* user) { return static_cast<Call*>(user)->should_stop(); }, &call));
  if (call.failure) std::rethrow_exception(call.failure);
}

}  // namespace peerheap_nccl
