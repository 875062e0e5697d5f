#include "runtime/context.hpp"

#include <algorithm>
#include <array>

#include "base/os/interrupt.hpp"
#include "base/os/process.hpp"
#include "base/profiler_range.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"
#include "exec/host/cpu_queue.hpp"
#include "exec/host/host_executor.hpp"
#include "memory/nccl.hpp"
#include "runtime/links/measure.hpp"

namespace peerheap::detail {

using bootstrap::Part;

Context::Context(runtime::BootstrapResult init_operation, const char* operation)
    : host_group_(std::move(init_operation.host_group)),
      topology_(std::move(init_operation.topology)),
      hosts_(std::move(init_operation.hosts)),
      fork_generation_(os::fork_generation()) {
  const Link parents_link = topology_.link;
  if (topology_.gpu) on_all_machines(operation, "", [&] { topology_.find_links(*host_group_, operation); });
  if (!topology_.speed.measured || topology_.link != parents_link)
    topology_.speed = tuning::usual_speed(topology_.link, host_group_->size());
  if (topology_.options.memory == Memory::nccl) {
    constexpr auto purpose = nccl::Comm::Purpose::windows;
    if (hosts_) {
      host_group_->fail_on_error([&] {
        windows_ = hosts_->split(rank_map().machine(), host_group_->rank(), purpose,
                                 nccl::WaitPolicy::of(*host_group_, operation));
      });
    } else {
      windows_ = nccl::Comm::join(*host_group_, operation, topology_.ordinal(), purpose);
    }
  }
  on_all_machines(operation, "", [&] { open_on_machine(operation); });
  if (hosts_)
    cluster_ = std::make_unique<runtime::Cluster>(hosts_, *host_group_, operation, topology_, *executor_, workspace_);
  if (topology_.options.tolerate_exits) host_group_->tolerate_exits();
  host_group_->together(operation, [this] { start_watchdog(); });
  if (topology_.wants_measuring() && size() > 1) topology_.speed = runtime::measure_links(*this, operation);
  topology_.measuring =
      runtime::Measuring::never;  // the communicators that are made from this one launch nothing at their start
  host_group_->finish_setting_up();
  host_group_->detect_mixed_collectives([this] { return !executor_->has_graphs() && executor_->idle(); });
  runtime::close_at_exit(*this, topology_.gpu.has_value());
}

Context::~Context() {
  watchdog_->pass_on_unthrown();
  runtime::forget_at_exit(*this);
}

void Context::finish() {
  if (CpuQueue::inside_task()) return;
  // On the CPU, what is under way and in no queue is another thread's own call, which may never end.
  const auto queued = topology_.gpu ? nullptr : executor_->mark_all_streams();
  const auto give_up_at =
      os::Clock::now() + (2 * host_group_->timeout());  // a stream may be held by work that is not ours
  bool over = false;
  const auto is_over_or_late = [&] {
    over = has_ended() || (queued && queued->passed() && !executor_->idle());
    return over || os::Clock::now() > give_up_at;
  };
  if (os::poll_unless_interrupted(is_over_or_late) && !over) {
    host_group_->fail(
        {bootstrap::Failure::Kind::timeout,
         text("rank ", host_group_->name(), " exited with operations that its streams had not got to after ",
              seconds(2 * host_group_->timeout())),
         host_group_->name()});
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): only if the host is out of memory
bool Context::has_ended() noexcept {
  try {
    return messages_->has_finished(runtime::Unmatched::cancelled);
  } catch (const std::exception& error) {
    host_group_->fail({bootstrap::Failure::Kind::other,
                       text("rank ", host_group_->name(), " could not finish its messages: ", error.what()),
                       host_group_->name()});
    return executor_->idle() && executor_->background_idle();
  }
}

void Context::abandon() noexcept {
  messages_->stop();
  watchdog_->pass_on_unthrown();
  watchdog_->abandon();
}

bool Context::has_request_on(std::span<const std::byte> memory) {
  return !host_group_->peer_status().failure && messages_->has_request_on(memory);
}

void Context::open_on_machine(const char* operation) {
  const auto processes = host_group_->agree(operation, [] { return Part{os::process_token()}; });
  holds_whole_process_ =
      std::ranges::count(processes, os::process_token(), &Part::bytes) == topology_.neighbours.in_process;

  host_group_->together(operation, [this] { prepare(); });
  window_ = memory::make_window(*host_group_, operation, *backend_, control_blocks() + control_bytes());
  host_group_->together(operation, [this] {
    lay_out_workspace();
    heap_ = std::make_unique<heap::Heap>(*host_group_, topology_.memory_kind(), *backend_, *executor_,
                                         [this](os::Duration wait_limit) { tidy(wait_limit); });
    messages_ = runtime::MessageService::make(*host_group_, topology_, *backend_, *executor_, workspace_.comm,
                                              control_blocks());
  });
}

void Context::start_watchdog() {
  reporter_ = std::make_unique<runtime::StatusReporter>(*host_group_, *workspace_.comm.status, cluster());
  runtime::TimeoutHint hint;
  if (topology_.gpu)
    hint.on_receive = runtime::hint_on_work_queues(exec::chosen_work_queues(), topology_.gpu->under_mps);
  if (topology_.gpu && topology_.neighbours.in_context > 1)
    hint.on_matmul =
        "; threads on one GPU need five work queues each for this, and if their shapes differ, must all capture a "
        "new call in a graph before any runs it";
  if (topology_.gpu && topology_.gpu->capability >= 90 && topology_.neighbours.on_gpu > 1 &&
      (topology_.gpu->under_mps || topology_.neighbours.in_context > 1))
    hint.blocks_that_leave_room =
        runtime::blocks_that_leave_room(topology_.gpu->multiprocessors, topology_.neighbours.on_gpu);
  watchdog_ = std::make_unique<runtime::Watchdog>(*host_group_, *workspace_.comm.status, *reporter_, topology_, hint,
                                                  runtime::Watchdog::Nccl{cluster(), windows()});
}

std::vector<Part> Context::agree(const char* operation, const std::function<std::string()>& step) {
  if (!hosts_) return host_group_->agree(operation, [&] { return Part{step()}; });
  return runtime::agree_across(*hosts_, *host_group_, operation, [&] {
    std::string mine;
    host_group_->together(operation, [&] { mine = step(); });
    return mine;
  });
}

void Context::on_all_machines(const char* operation, const std::string& request,
                              const std::function<void()>& collective) {
  if (!hosts_) return collective();
  const auto parts = runtime::agree_across(*hosts_, *host_group_, operation, [&] {
    collective();
    return request;
  });
  const auto other = std::ranges::find_if(parts, [&](const Part& part) { return part.bytes != request; });
  if (other == parts.end()) return;
  const auto peer = static_cast<int>(other - parts.begin());
  throw Mismatch(text("rank ", host_group_->name(), " called ", operation, " for ", request, ", and rank ", peer,
                      " for ", other->bytes),
                 peer, operation);
}

Context& Context::usable(Context* context) {
  if (context == nullptr) throw InvalidArgument("the communicator is closed");
  if (!context->belongs_to_this_process()) {
    throw InvalidArgument("the communicator belongs to the process that this one was forked from");
  }
  return *context;
}

bool Context::belongs_to_this_process() const { return fork_generation_ == os::fork_generation(); }

std::shared_ptr<const Allocation> Context::allocate(const char* operation, std::size_t count, std::size_t element_bytes,
                                                    const std::string& request) {
  const ops::ProfilerRange range(operation);
  watchdog_->check();
  std::shared_ptr<const Allocation> allocation;
  with_host_group([&](bootstrap::HostGroup& /*host group*/) {
    on_all_machines(operation, request, [&] {
      check_links(operation);
      allocation = heap_->allocate(operation, count, element_bytes, request);
    });
  });
  return allocation;
}

void Context::rendezvous(const void* data, std::size_t bytes) {
  const ops::ProfilerRange range("rendezvous");
  watchdog_->check();
  with_host_group([&](bootstrap::HostGroup& /*host group*/) {
    on_all_machines("rendezvous", text(bytes, " bytes"), [&] {
      check_links("rendezvous");
      heap_->rendezvous(data, bytes);
    });
  });
}

void Context::refuse_on_all_ranks(const char* operation, const InvalidArgument& refusal) {
  watchdog_->check();
  std::string_view reason = refusal.what();
  if (const std::string prefix = text(operation, ": "); reason.starts_with(prefix)) reason.remove_prefix(prefix.size());
  with_host_group([&](bootstrap::HostGroup& /*host group*/) {
    agree(operation, [&]() -> std::string { throw InvalidArgument(std::string(reason)); });
  });
}

void Context::set_timeout(os::Duration timeout) {
  host_group_->set_timeout(timeout);
  kernel::store<kernel::Order::relaxed>(&workspace_.comm.status->timeout_ns,
                                        static_cast<kernel::Word>(std::chrono::nanoseconds(timeout).count()));
}

void Context::abort() {
  if (const auto now = host_group_->peer_status(); !now.failure && now.dead == 0) {
    host_group_->fail({bootstrap::Failure::Kind::peer_lost,
                       text("rank ", host_group_->name(), " aborted the communicator"), host_group_->name(), "abort"});
  }
  watchdog_->count_as_thrown();
}

void Context::give_up(const char* operation) {
  host_group_->fail(host_group_->interruption(operation));
  watchdog_->count_as_thrown();
}

void Context::fail(const char* operation, const char* reason) {
  host_group_->fail({bootstrap::Failure::Kind::other,
                     text("rank ", host_group_->name(), " could not queue ", operation, ": ", reason),
                     host_group_->name(), operation});
  watchdog_->count_as_thrown();
}

std::shared_ptr<const void> Context::keep_handle_valid() const {
  return std::make_shared<const std::array<std::shared_ptr<std::byte>, 3>>(
      std::array{private_state_, status_, window_.first});
}

/// A user's kernels would crawl on such buffers without a word.
void Context::check_links(const char* operation) const {
  if (topology_.link_fault.empty()) return;
  throw InvalidArgument(text(operation, ": symmetric buffers cannot lie on the GPUs, since ", topology_.link_fault,
                             ". Or use ordinary arrays, or ask for pinned memory, as PEERHEAP_MEMORY=pinned does"),
                        -1, operation);
}

void Context::prepare() {
  if (topology_.gpu) {
    tidy(os::Duration(2));
    executor_ = exec::make_cuda_executor(*topology_.gpu, {.dependent_launch = topology_.options.dependent_launch,
                                                          .shares_context = topology_.neighbours.in_context > 1});
  } else {
    exec::notice_driver();
    executor_ = std::make_unique<exec::HostExecutor>();
  }
  backend_ = windows_ ? std::make_unique<memory::NcclBackend>(topology_.ordinal(), windows_)
                      : memory::make_backend(topology_.memory_kind());
  private_state_ = executor_->allocate_private(sizeof(kernel::PrivateState));
  status_ = executor_->allocate_mailbox(sizeof(device::detail::Status));
}

void Context::lay_out_workspace() {
  auto* state = private_state();
  const std::size_t room = topology_.options.workspace_bytes - sizeof(kernel::Header);
  const std::size_t slots = 2 * static_cast<std::size_t>(host_group_->size());
  const std::size_t inbox_slot = round_down(room / 6 / slots, 256);
  workspace_ = {.comm = {.first = window_.of(0),
                         .own = window_.of(host_group_->rank()),
                         .counters = &state->counters,
                         .status = reinterpret_cast<device::detail::Status*>(status_.get()),
                         .extra_wait_ns = 0,
                         .stride = window_.stride,
                         .poll_pause_ns = tuning::costs_of(topology_.link).poll_pause_ns,
                         .rank = host_group_->rank(),
                         .size = host_group_->size(),
                         .timeouts = 1},
                .progress = &state->progress,
                .peers = (~kernel::RankMask{0} >> (rank_limit - host_group_->size())) &
                         ~(kernel::RankMask{1} << host_group_->rank()),
                .inbox_slot = static_cast<std::uint32_t>(inbox_slot),
                .staging_slot = static_cast<std::uint32_t>(round_down((room / slots) - inbox_slot, 256)),
                .progress_copies = topology_.block_budget,
                .in_host_memory = !topology_.gpu || topology_.options.memory == Memory::pinned};
  set_timeout(host_group_->timeout());
  workspace_.comm.status->while_waiting = &os::interrupted;
  executor_->clear(window_.of(host_group_->rank()), sizeof(kernel::Header) + (slots * inbox_slot));
  executor_->clear(window_.of(host_group_->rank()) + control_blocks(), control_bytes());
}

/// Call only between two exchanges. Freeing holds up the other threads' launches, so it waits for a collective that
/// has all of this process's ranks inside it.
void Context::tidy(os::Duration wait_limit) const {
  if (!topology_.gpu || !holds_whole_process_) return;
  exec::free_deferred(wait_limit);
  nccl::wait_for_background();
}

}  // namespace peerheap::detail
