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

namespace peerheap::detail {

using bootstrap::Part;

Context::Context(ops::Gathering gathering, const char* operation)
    : team_(std::move(gathering.team)),
      site_(std::move(gathering.site)),
      hosts_(std::move(gathering.hosts)),
      fork_generation_(os::fork_generation()) {
  if (site_.gpu) on_all_machines(operation, "", [&] { site_.find_links(*team_, operation); });
  if (site_.options.memory == Memory::nccl) {
    constexpr auto purpose = nccl::Comm::Purpose::windows;
    if (hosts_) {
      team_->fail_on_error([&] {
        windows_ = hosts_->split(roster().machine(), team_->rank(), purpose, nccl::Patience::of(*team_, operation));
      });
    } else {
      windows_ = nccl::Comm::join(*team_, operation, site_.ordinal(), purpose);
    }
  }
  on_all_machines(operation, "", [&] { open_on_machine(operation); });
  if (hosts_) cluster_ = std::make_unique<ops::Cluster>(hosts_, *team_, operation, site_, *executor_, workspace_);
  team_->together(operation, [this] { start_watchdog(); });
  team_->finish_setting_up();
  team_->detect_mixed_collectives([this] { return !executor_->has_graphs() && executor_->idle(); });
  ops::close_at_exit(*this, site_.gpu.has_value());
}

Context::~Context() {
  watchdog_->pass_on_unthrown();
  ops::forget_at_exit(*this);
}

void Context::finish() {
  if (CpuQueue::inside_task()) return;
  // On the CPU, what is under way and in no queue is another thread's own call, which may never end.
  const auto queued = site_.gpu ? nullptr : executor_->mark_all_streams();
  const auto give_up_at = os::Clock::now() + (2 * team_->timeout());  // a stream may be held by work that is not ours
  bool over = false;
  const auto is_over_or_late = [&] {
    over = has_ended() || (queued && queued->passed() && !executor_->idle());
    return over || os::Clock::now() > give_up_at;
  };
  if (os::poll_unless_interrupted(is_over_or_late) && !over) {
    team_->fail({bootstrap::Failure::Kind::timeout,
                 text("rank ", team_->name(), " exited with operations that its streams had not got to after ",
                      seconds(2 * team_->timeout())),
                 team_->name()});
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): only if the host is out of memory
bool Context::has_ended() noexcept {
  try {
    return messages_->has_finished(ops::Unmatched::cancelled);
  } catch (const std::exception& error) {
    team_->fail({bootstrap::Failure::Kind::other,
                 text("rank ", team_->name(), " could not finish its messages: ", error.what()), team_->name()});
    return executor_->idle() && executor_->background_idle();
  }
}

void Context::abandon() noexcept {
  messages_->stop();
  watchdog_->pass_on_unthrown();
  watchdog_->abandon();
}

bool Context::has_request_on(std::span<const std::byte> memory) {
  return !team_->news().failure && messages_->has_request_on(memory);
}

void Context::open_on_machine(const char* operation) {
  const auto processes = team_->agree(operation, [] { return Part{os::process_token()}; });
  holds_whole_process_ =
      std::ranges::count(processes, os::process_token(), &Part::bytes) == site_.neighbours.in_process;

  team_->together(operation, [this] { prepare(); });
  window_ = memory::make_window(*team_, operation, *backend_, control_blocks() + control_bytes());
  team_->together(operation, [this] {
    lay_out_workspace();
    heap_ = std::make_unique<heap::Heap>(*team_, site_.memory_kind(), *backend_, *executor_,
                                         [this](os::Duration patience) { tidy(patience); });
    messages_ = ops::MessageService::make(*team_, site_, *backend_, *executor_, workspace_.comm, control_blocks());
  });
}

void Context::start_watchdog() {
  inquiry_ = std::make_unique<ops::Inquiry>(*team_, *workspace_.comm.status, cluster());
  ops::Advice advice;
  if (site_.gpu) advice.on_receive = ops::advice_on_work_queues(exec::chosen_work_queues(), site_.gpu->under_mps);
  if (site_.gpu && site_.neighbours.in_context > 1)
    advice.on_matmul =
        "; threads on one GPU need five work queues each for this, and if their shapes differ, must all capture a "
        "new call in a graph before any runs it";
  if (site_.gpu && site_.gpu->capability >= 90 && site_.neighbours.on_gpu > 1 &&
      (site_.gpu->under_mps || site_.neighbours.in_context > 1))
    advice.blocks_that_leave_room = ops::blocks_that_leave_room(site_.gpu->multiprocessors, site_.neighbours.on_gpu);
  watchdog_ = std::make_unique<ops::Watchdog>(*team_, *workspace_.comm.status, *inquiry_, site_, advice,
                                              ops::Watchdog::Nccl{cluster(), windows()});
}

std::vector<Part> Context::agree(const char* operation, const std::function<std::string()>& step) {
  if (!hosts_) return team_->agree(operation, [&] { return Part{step()}; });
  return ops::agree_across(*hosts_, *team_, operation, [&] {
    std::string mine;
    team_->together(operation, [&] { mine = step(); });
    return mine;
  });
}

void Context::on_all_machines(const char* operation, const std::string& request,
                              const std::function<void()>& collective) {
  if (!hosts_) return collective();
  const auto parts = ops::agree_across(*hosts_, *team_, operation, [&] {
    collective();
    return request;
  });
  const auto other = std::ranges::find_if(parts, [&](const Part& part) { return part.bytes != request; });
  if (other == parts.end()) return;
  const auto peer = static_cast<int>(other - parts.begin());
  throw Mismatch(
      text("rank ", team_->name(), " called ", operation, " for ", request, ", and rank ", peer, " for ", other->bytes),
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
  with_team([&](bootstrap::Team& /*team*/) {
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
  with_team([&](bootstrap::Team& /*team*/) {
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
  with_team([&](bootstrap::Team& /*team*/) {
    agree(operation, [&]() -> std::string { throw InvalidArgument(std::string(reason)); });
  });
}

void Context::give_up(const char* operation) {
  team_->fail(team_->interruption(operation));
  watchdog_->count_as_thrown();
}

void Context::fail(const char* operation, const char* reason) {
  team_->fail({bootstrap::Failure::Kind::other,
               text("rank ", team_->name(), " could not queue ", operation, ": ", reason), team_->name(), operation});
  watchdog_->count_as_thrown();
}

std::shared_ptr<const void> Context::keep_handle_valid() const {
  return std::make_shared<const std::array<std::shared_ptr<std::byte>, 3>>(
      std::array{private_state_, status_, window_.first});
}

/// A user's kernels would crawl on such buffers without a word.
void Context::check_links(const char* operation) const {
  if (site_.link_fault.empty()) return;
  throw InvalidArgument(text(operation, ": symmetric buffers cannot lie on the GPUs, since ", site_.link_fault,
                             ". Or use ordinary arrays, or ask for pinned memory, as PEERHEAP_MEMORY=pinned does"),
                        -1, operation);
}

void Context::prepare() {
  if (site_.gpu) {
    tidy(os::Duration(2));
    executor_ = exec::make_cuda_executor(*site_.gpu, {.dependent_launch = site_.options.dependent_launch,
                                                      .shares_context = site_.neighbours.in_context > 1});
  } else {
    exec::notice_driver();
    executor_ = std::make_unique<exec::HostExecutor>();
  }
  backend_ = windows_ ? std::make_unique<memory::NcclBackend>(site_.ordinal(), windows_)
                      : memory::make_backend(site_.memory_kind());
  private_state_ = executor_->allocate_private(sizeof(protocol::PrivateState));
  status_ = executor_->allocate_mailbox(sizeof(device::detail::Status));
}

void Context::lay_out_workspace() {
  auto* state = private_state();
  const std::size_t room = site_.options.workspace_bytes - sizeof(protocol::Header);
  const std::size_t slots = 2 * static_cast<std::size_t>(team_->size());
  const std::size_t inbox_slot = round_down(room / 6 / slots, 256);
  workspace_ = {.comm = {.first = window_.of(0),
                         .own = window_.of(team_->rank()),
                         .counters = &state->counters,
                         .status = reinterpret_cast<device::detail::Status*>(status_.get()),
                         .timeout_ns = static_cast<std::uint64_t>(std::chrono::nanoseconds(team_->timeout()).count()),
                         .stride = window_.stride,
                         .poll_pause_ns = ops::costs_of(site_.link).poll_pause_ns,
                         .rank = team_->rank(),
                         .size = team_->size()},
                .progress = &state->progress,
                .inbox_slot = static_cast<std::uint32_t>(inbox_slot),
                .staging_slot = static_cast<std::uint32_t>(round_down((room / slots) - inbox_slot, 256)),
                .progress_copies = site_.block_budget,
                .in_host_memory = !site_.gpu || site_.options.memory == Memory::pinned};
  workspace_.comm.status->while_waiting = &os::interrupted;
  executor_->clear(window_.of(team_->rank()), sizeof(protocol::Header) + (slots * inbox_slot));
  executor_->clear(window_.of(team_->rank()) + control_blocks(), control_bytes());
}

/// Call only between two exchanges. Freeing holds up the other threads' launches, so it waits for a collective that
/// has all of this process's ranks inside it.
void Context::tidy(os::Duration patience) const {
  if (!site_.gpu || !holds_whole_process_) return;
  exec::free_retired(patience);
  nccl::wait_for_background();
}

}  // namespace peerheap::detail
