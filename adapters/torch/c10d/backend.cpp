// A group's life: setting up, dividing and leaving.
#include "backend.hpp"

#include <c10/util/ScopeExit.h>

#include <set>

namespace peerheap_torch {
namespace {

constexpr int shrink_abort = 1;  // torch.distributed.SHRINK_ABORT

}  // namespace

Backend::Backend(std::unique_ptr<Members> members, int rank, int size, Timeout timeout)
    : c10d::Backend(rank, size), members_(std::move(members)), timeout_(timeout) {
  init();
}

c10::intrusive_ptr<c10d::Backend::Options> Backend::getBackendOptions() {
  auto options = c10::make_intrusive<Options>(timeout_.load());
  options->group_name = getGroupUid();
  return options;
}

std::vector<std::shared_ptr<Runner>> Backend::runners() const {
  const std::scoped_lock lock(mutex_);
  std::vector all{on_gpu_, on_cpu_};
  std::erase(all, nullptr);
  return all;
}

std::shared_ptr<Runner> Backend::runner_on(const char* operation, c10::Device device) {
  if (left_) refuse(operation, "the process group has been destroyed");
  if (!device.is_cpu() && !device.is_cuda())
    refuse(operation, "the tensors are on ", device, ", and must be on the CPU or a CUDA device");
  std::shared_ptr<Runner>& slot = device.is_cpu() ? on_cpu_ : on_gpu_;
  std::unique_lock lock(mutex_);
  if (!slot) {
    lock.unlock();
    const auto joined = members_->join(device);
    joined->transport->set_timeout(timeout_);
    lock.lock();
    if (!slot) slot = joined;
    lock.unlock();  // before `joined` goes
  }
  const c10::Device own = slot->transport->device;  // a slot is written once
  if (device.is_cuda() && device.has_index() && device != own)
    refuse(operation, "the tensors are on ", device, ", and this group runs on ", own);
  return slot;
}

std::shared_ptr<Runner> Backend::runner_for(const Call& call) {
  const c10::Device device = (call.outputs.empty() ? call.inputs : call.outputs).front().device();
  for (const Tensors* tensors : {&call.inputs, &call.outputs}) {
    for (const Tensor& x : *tensors) {
      if (x.layout() != (call.type == c10d::OpType::_ALLREDUCE_SPARSE ? at::kSparse : at::kStrided) || x.is_nested())
        refuse(call.operation(), "it cannot take a tensor that is nested or has the layout ", x.layout());
      if (x.device() != device)
        refuse(call.operation(), "the tensors are on ", device, " and ", x.device(), ", and must be on one device");
    }
  }
  return runner_on(call.operation(), device);
}

void Backend::setTimeout(Timeout timeout) {
  if (timeout <= kNoTimeout) refuse("set_timeout", "the timeout is ", timeout.count(), " ms, and must be positive");
  for (const auto& runner : runners()) runner->transport->set_timeout(timeout);
  timeout_ = timeout;
}

c10d::ErrorType Backend::getError() {
  for (const auto& runner : runners()) {
    try {
      runner->transport->check();
    } catch (const Error& error) {
      note_failure(*runner->transport, std::current_exception(), Heard::not_yet);
      return error.status == PEERHEAP_TIMEOUT ? c10d::ErrorType::TIMEOUT : c10d::ErrorType::COMM_ERROR;
    }
  }
  return c10d::ErrorType::SUCCESS;
}

c10::intrusive_ptr<c10d::Backend> Backend::split(const c10::intrusive_ptr<c10d::Store>& store,
                                                 const std::vector<int>& ranks,
                                                 const c10::intrusive_ptr<c10d::Backend::Options>& options) {
  const auto own = std::ranges::find(ranks, rank_);
  if (own == ranks.end()) return nullptr;
  // PyTorch asks once for each kind of device, and names the new group afterwards.
  if (auto same = last_child_.lock(); same && same->getGroupUid().empty()) return same;
  auto child = members_->subgroup(store, "split", static_cast<int>(own - ranks.begin()), static_cast<int>(ranks.size()),
                                  options ? options->timeout : timeout_.load());
  last_child_ = child;
  return child;
}

c10::intrusive_ptr<c10d::Backend> Backend::merge(const c10::intrusive_ptr<c10d::Store>& store,
                                                 const c10::intrusive_ptr<c10d::Backend::Options>& options,
                                                 const int& rank, const int& size) {
  if (auto same = last_child_.lock(); same && same->getGroupUid().empty()) return same;
  auto child = members_->subgroup(store, "merge", rank, size, options->timeout);
  last_child_ = child;
  return child;
}

// The survivors meet in the store, so it does not matter whether the others are dead, stopped or running.
c10::intrusive_ptr<c10d::Backend> Backend::shrink(const std::vector<std::int64_t>& excluded, int flags,
                                                  const c10::intrusive_ptr<c10d::Backend::Options>& options) {
  const std::set<std::int64_t> gone(excluded.begin(), excluded.end());
  if (gone.contains(rank_)) refuse("shrink", "rank ", rank_, " is excluded, and must not call it");
  if (!gone.empty() && (*gone.begin() < 0 || *gone.rbegin() >= size_))
    refuse("shrink", "an excluded rank is out of range for ", size_, " ranks");
  for (const auto& runner : runners()) {
    forgive(*runner->transport);
    if ((flags & shrink_abort) != 0) runner->transport->abort();
  }
  replaced_ = true;
  const auto before = static_cast<int>(std::distance(gone.begin(), gone.lower_bound(rank_)));
  return members_->subgroup(nullptr, "without " + c10::Join(",", gone), rank_ - before,
                            size_ - static_cast<int>(gone.size()), options ? options->timeout : timeout_.load());
}

void Backend::abort() {
  for (const auto& runner : runners()) {
    forgive(*runner->transport);
    runner->transport->abort();
  }
  leave(Members::Leaving::at_once);
}

void Backend::shutdown() { leave(replaced_ ? Members::Leaving::whatever_failed : Members::Leaving::in_order); }

void Backend::leave(Members::Leaving how) {
  if (::getpid() != pid_) return;  // a forked child has none of the threads, and the group is its parent's
  const auto all = runners();
  // The call under a signal handler cannot end before the handler does. The process's end closes the group then.
  const bool interrupted = std::ranges::any_of(all, [](const auto& it) { return it->transport->is_interrupted(); });
  if (how != Members::Leaving::at_once && !interrupted) {
    for (const auto& runner : all) runner->drain();
  }
  if (left_.exchange(true) || interrupted) return;
  const auto finish = c10::make_scope_exit([&] {
    for (const auto& runner : all) runner->transport->finish_closing();
  });
  for (const auto& runner : all) runner->transport->begin_closing();
  members_->close(how);
}

}  // namespace peerheap_torch
