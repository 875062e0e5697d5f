#include "peerheap/communicator.hpp"

#include <atomic>

#include "base/os/process.hpp"
#include "base/profiler_range.hpp"
#include "base/text.hpp"
#include "bootstrap/census.hpp"
#include "peerheap/local.hpp"
#include "runtime/call.hpp"
#include "runtime/context.hpp"

namespace peerheap {
namespace {

using bootstrap::HostGroup;
using detail::Context;

struct Counts {
  std::atomic<int> joins_from_env = 0;
  std::atomic<int> open_on_gpus = 0;
};

std::unique_ptr<Context> open(std::shared_ptr<bootstrap::Transport> transport, int rank, int size,
                              const CommunicatorOptions& options) {
  const ops::ProfilerRange range("init");
  return std::make_unique<Context>(runtime::join_on_one_machine(std::move(transport), rank, size, options), "init");
}

std::unique_ptr<Context> open(
    const bootstrap::Job& job, const AllGather& all_gather, const CommunicatorOptions& options,
    const std::function<void()>& on_joined = [] {}) {
  const ops::ProfilerRange range("init");
  return std::make_unique<Context>(runtime::join_processes(job, all_gather, options, on_joined), "init");
}

/// Takes a context out of use. Gives nothing if there is none, or if it is a forked parent's, which must be left alone.
std::unique_ptr<Context> withdraw(std::unique_ptr<Context>& context) noexcept {
  if (context) *context->context_ref() = nullptr;
  if (context && !context->belongs_to_this_process()) {
    static std::atomic<void*> inherited;
    inherited = context.release();
  }
  return std::move(context);
}

void leave_without_waiting(std::unique_ptr<Context> context) noexcept {
  if (!context) return;
  if (context->topology().gpu) --os::per_process<Counts>().open_on_gpus;
  // The kernel that looks for unread messages waits for nobody, unless a work queue is blocked.
  const bool needs_no_peer = context->executor().idle() && !context->messages().has_pending();
  if (needs_no_peer && os::poll_for(os::Duration(100), [&] { return context->has_ended(); })) return;
  // What the user's handler refers to may not outlive the communicator.
  context->watchdog().replace_handlers(runtime::default_handlers(context->rank_map().rank()));
  Context* lingering = context.release();
  const auto finish = [lingering] {
    os::poll_until([&] { return lingering->has_ended(); });
    delete lingering;
  };
  try {
    os::start_thread("peerheap-leave", finish).detach();
  } catch (const std::exception&) {
    finish();
  }
}

/// The context of an open communicator that has not failed.
Context& healthy(const Communicator& comm) {
  Context& context = detail::context_of(comm);
  context.watchdog().check();
  return context;
}

}  // namespace

Context& detail::context_of(const Communicator& comm) { return Context::usable(comm.context_.get()); }

ThreadRanks::ThreadRanks(int size) {
  bootstrap::check_fits_one_machine("ThreadRanks", size);
  hub_ = std::make_shared<detail::ThreadHub>(size);
}

Communicator Communicator::from_env(const CommunicatorOptions& options) {
  const int number = ++os::per_process<Counts>().joins_from_env;  // the n-th call of each rank meets the others' n-th
  bootstrap::Job job = bootstrap::job_from_environment();
  job.id += text('#', number);
  bool joined = false;
  try {
    return Communicator(open(job, nullptr, options, [&] { joined = true; }));
  } catch (const Error& error) {
    const bool gave_up = dynamic_cast<const Timeout*>(&error) != nullptr || os::interrupted();
    if (gave_up && !joined)
      --os::per_process<Counts>().joins_from_env;  // another try meets a rank that is still to come
    throw;
  }
}

Communicator Communicator::from_all_gather(int rank, int size, const AllGather& all_gather,
                                           const CommunicatorOptions& options) {
  return Communicator(
      open(bootstrap::job_from_all_gather(rank, size, all_gather, runtime::host_id_of(options)), all_gather, options));
}

std::optional<Communicator> Communicator::from_name(const std::string& name, int rank, int size,
                                                    const CommunicatorOptions& options,
                                                    const std::function<bool()>& give_up) {
  bootstrap::check_rank_and_size("from_name", rank, size);
  bootstrap::check_fits_one_machine("from_name", size);
  const bootstrap::Job job{text("named ", name, ' ', machine_fingerprint()), rank, size};
  if (!bootstrap::await_all_ranks(job, runtime::resolve_timeout(options.timeout), give_up)) return std::nullopt;
  return Communicator(open(job, nullptr, options));
}

std::optional<int> current_gpu() { return runtime::default_gpu(); }

void set_current_gpu(int gpu) { exec::set_current_ordinal(gpu); }

std::uint64_t machine_fingerprint() {
  return bootstrap::fingerprint(bootstrap::place_of_process(runtime::host_id_of({})));
}

Communicator Communicator::from_threads(const ThreadRanks& ranks, int rank, const CommunicatorOptions& options) {
  if (!ranks.hub_) throw InvalidArgument("from_threads: the ThreadRanks have been moved from");
  bootstrap::check_rank_and_size("from_threads", rank, ranks.hub_->size());
  (void)runtime::resolve_timeout(options.timeout);  // a rank can join only once
  return Communicator(open(ranks.hub_->join(rank), rank, ranks.hub_->size(), options));
}

Communicator::Communicator(std::unique_ptr<Context> context)
    : context_(std::move(context)),
      rank_(context_->rank_map().rank()),
      size_(context_->rank_map().size()),
      machines_(context_->rank_map().machines()),
      memory_(context_->topology().options.memory) {
  for (int rank = 0; rank < size_; ++rank) machine_of_.push_back(context_->rank_map().machine_of(rank));
  if (const auto& gpu = context_->topology().gpu) {
    gpu_ = gpu->ordinal;
    ++os::per_process<Counts>().open_on_gpus;
  }
}

Communicator::Communicator(Communicator&& other) noexcept = default;

Communicator& Communicator::operator=(Communicator&& other) noexcept {
  if (this == &other) return *this;
  leave_without_waiting(withdraw(context_));
  context_ = std::move(other.context_);
  rank_ = other.rank_;
  size_ = other.size_;
  machines_ = other.machines_;
  machine_of_ = std::move(other.machine_of_);
  memory_ = other.memory_;
  gpu_ = other.gpu_;
  return *this;
}

Communicator::~Communicator() { leave_without_waiting(withdraw(context_)); }

void Communicator::close() {
  auto context = withdraw(context_);
  if (!context) return;
  const ops::ProfilerRange range("close");
  if (!os::poll_unless_interrupted([&] { return context->has_ended(); })) {
    context->give_up("close");
    return leave_without_waiting(std::move(context));
  }
  const auto failure = context->watchdog().take_unthrown();
  const bool only_rank_here = context->topology().neighbours.in_process == 1;
  const bool uses_nccl = machines_ > 1 || memory_ == Memory::nccl;
  context.reset();
  // Other ranks of this process may have kernels that wait, or be capturing: see exec/cuda/deferred_free.hpp. A rank
  // counts as open until it has given back all that it has of CUDA's.
  if (gpu_ && (--os::per_process<Counts>().open_on_gpus == 0 || only_rank_here)) exec::free_deferred(os::Duration(20));
  if (uses_nccl) nccl::wait_for_background();
  if (failure) failure->raise();
}

int Communicator::machine_of(int rank) const {
  runtime::check_peer("machine_of", rank, static_cast<int>(machine_of_.size()));
  return machine_of_[static_cast<std::size_t>(rank)];
}

std::shared_ptr<const detail::Allocation> Communicator::allocate_elements(std::size_t count,
                                                                          std::size_t element_bytes) {
  return detail::context_of(*this).allocate("allocate", count, element_bytes,
                                            text(count, " elements of ", element_bytes, " bytes"));
}

device::CommunicatorView Communicator::device_view() const {
  detail::check_one_machine("device_view", machines_ > 1);
  return device::detail::view_of(healthy(*this).workspace().comm);
}

void Communicator::synchronize(StreamRef stream) {
  const ops::ProfilerRange range("synchronize");
  Context& context = detail::context_of(*this);
  context.executor().synchronize(stream);
  context.watchdog().conclude();
  context.watchdog().check();
}

void Communicator::synchronize() {
  const ops::ProfilerRange range("synchronize");
  Context& context = detail::context_of(*this);
  os::poll_unless_interrupted([&] { return context.messages().has_finished(runtime::Unmatched::awaited); });
  context.watchdog().conclude();
  context.watchdog().check();
}

void Communicator::check() const { healthy(*this); }

void Communicator::set_timeout(std::chrono::milliseconds timeout) {
  detail::context_of(*this).set_timeout(runtime::resolve_timeout(timeout));
}

void Communicator::abort() { detail::context_of(*this).abort(); }

std::optional<Communicator> Communicator::split(std::optional<int> color, int key) {
  const ops::ProfilerRange range("split");
  Context& context = healthy(*this);
  return context.with_host_group([&](HostGroup& host_group) -> std::optional<Communicator> {
    auto child = runtime::split_by_color(context, host_group, color, key);
    if (!child) return std::nullopt;
    return Communicator(std::make_unique<Context>(std::move(*child), "split"));
  });
}

Communicator Communicator::shrink(std::optional<std::chrono::milliseconds> timeout) {
  const ops::ProfilerRange range("shrink");
  Context& context = detail::context_of(*this);
  const os::Duration wait_limit = runtime::resolve_timeout(timeout.value_or(context.timeout()));
  return context.with_host_group([&](HostGroup& host_group) {
    if (machines_ > 1 && context.cluster()->survivor_ring().is_used()) {
      throw InvalidArgument(
          "shrink: a communicator that spans machines can be shrunk only once; shrink the new one, or join anew", -1,
          "shrink");
    }
    // Another machine may call a timeout later than this one, and then wait as long for a rank of its own.
    const auto deadline = os::Clock::now() + (2 * wait_limit);
    auto survivors = host_group.shrink(wait_limit);
    context.watchdog().count_as_thrown();
    auto hosts = machines_ > 1 ? runtime::join_other_survivors(context, host_group, *survivors, deadline) : nullptr;
    auto windows = context.heap().all_windows();
    // NCCL owns the mappings of its windows, and threads have the same addresses as a rank that they drop.
    const bool can_move = memory_ != Memory::nccl && context.topology().neighbours.in_process == 1;
    heap::relocate(windows, host_group, *survivors, can_move ? &context.backend() : nullptr, context.executor(),
                   &runtime::any_request_on);
    auto child = std::make_unique<Context>(
        runtime::BootstrapResult{std::move(survivors), context.topology(), std::move(hosts)}, "shrink");
    child->heap().inherit(std::move(windows));
    return Communicator(std::move(child));
  });
}

}  // namespace peerheap
