// Joining, splitting and leaving.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cmath>
#include <cstring>

#include "capi/handles.hpp"
#include "failures.hpp"
#include "operation.hpp"
#include "peerheap/local.hpp"
#include "peerheap/nccl.hpp"

namespace peerheap::python {
namespace {

using namespace nb::literals;

constexpr const char* joining = "init";

std::optional<os::Duration> to_timeout(const char* operation, nb::handle given) {
  if (given.is_none()) return std::nullopt;
  double value = 0;
  if (!nb::try_cast(given, value)) refuse_type(operation, "timeout", given, "a number of seconds");
  // The library checks the range. This only keeps the conversion defined.
  if (!(std::abs(value) < 1e15)) refuse(operation, "timeout is ", value, ", and must be from 0.001 to 1e+09 seconds");
  return std::chrono::round<os::Duration>(std::chrono::duration<double>(value));
}

/// The options of one rank, and the warnings that it has had while joining.
class Settings {
 public:
  Settings(nb::handle timeout, nb::handle memory, nb::handle gpu, nb::handle max_blocks, nb::handle workspace_bytes,
           bool dependent_launch)
      : options_{.timeout = to_timeout(joining, timeout),
                 .memory = to_choice<Memory>(joining, "memory", memory),
                 .gpu = gpu.is_none() ? std::nullopt : std::optional(to_integer(joining, "device", gpu)),
                 .max_blocks = to_integer(joining, "max_blocks", max_blocks),
                 .workspace_bytes = to_integer<std::size_t>(joining, "workspace_bytes", workspace_bytes),
                 .dependent_launch = dependent_launch} {}

  template <class Join>
  std::pair<Rank, std::vector<std::string>> join(const Failures* failures, const Join& join) const {
    const auto warnings = std::make_shared<Warnings>();
    CommunicatorOptions options = options_;
    options.on_warning = [warnings](const std::string& warning) {
      const std::scoped_lock lock(warnings->mutex);
      warnings->later ? warnings->later(warning) : warnings->all.push_back(warning);
    };
    if (failures != nullptr) options.on_error = failures->handler();
    std::optional<Rank> rank;
    run_without_gil([&] {
      Communicator comm = join(options);
      const std::scoped_lock lock(warnings->mutex);
      warnings->later = runtime::default_handlers(comm.rank()).on_warning;
      rank.emplace(std::move(comm));
    });
    return {std::move(rank).value(), warnings->all};  // NOLINT(bugprone-unchecked-optional-access)
  }

 private:
  struct Warnings {
    std::mutex mutex;
    std::vector<std::string> all;
    std::function<void(const std::string&)> later;  // they come on the library's threads, which never take the GIL
  };

  CommunicatorOptions options_;
};

void gather_through(nb::handle all_gather, std::span<const std::byte> mine, std::span<std::byte> all) {
  const nb::gil_scoped_acquire locked;
  const nb::object result = call_python(all_gather, nb::make_tuple(nb::bytes(mine.data(), mine.size())));
  const auto parts = nb::cast<nb::bytes>(result);
  if (parts.size() != all.size()) refuse(joining, "all_gather must return each rank's bytes, in rank order");
  std::memcpy(all.data(), parts.data(), all.size());
}

void bind_joining(nb::module_& module) {
  using bootstrap::Job;
  nb::class_<Job>(module, "Job")
      .def_static("from_environment", &bootstrap::job_from_environment)
      .def_ro("launcher", &Job::launcher)
      .def_ro("rank", &Job::rank)
      .def_ro("size", &Job::size)
      .def_ro("local_rank", &Job::local_rank)
      .def_prop_ro("on_one_machine", [](const Job& job) { return job.layout == bootstrap::Layout::one_machine; });
  module.def(
      "timeout_seconds",
      [](nb::handle given) {
        return std::chrono::duration<double>(runtime::resolve_timeout(to_timeout(joining, given))).count();
      },
      "given"_a.none());
  module.def(
      "run_beside_captures", [](int gpu, nb::handle work) { exec::run_beside_captures(gpu, [&] { work(); }); }, "gpu"_a,
      "work"_a);
  module.def("place", &machine_fingerprint);
  nb::class_<ThreadRanks>(module, "ThreadRanks")
      .def(
          "__init__",
          [](ThreadRanks* self, nb::handle size) { new (self) ThreadRanks(to_integer("init_threads", "size", size)); },
          "size"_a.none());
  nb::class_<Settings>(module, "Settings")
      .def(nb::init<nb::handle, nb::handle, nb::handle, nb::handle, nb::handle, bool>(), "timeout"_a.none(),
           "memory"_a.none(), "gpu"_a.none(), "max_blocks"_a.none(), "workspace_bytes"_a.none(), "dependent_launch"_a)
      .def(
          "from_env",
          [](const Settings& settings, const Failures* failures) {
            return settings.join(failures, &Communicator::from_env);
          },
          "failures"_a.none())
      .def(
          "from_nccl",
          [](const Settings& settings, nb::handle handle, const Failures* failures) {
            auto* existing = reinterpret_cast<ncclComm*>(to_integer<std::size_t>(joining, "nccl_comm", handle));
            return settings.join(failures, [&](const auto& options) { return from_nccl(existing, options); });
          },
          "handle"_a, "failures"_a.none())
      .def(
          "from_threads",
          [](const Settings& settings, const ThreadRanks& ranks, int rank, const Failures* failures) {
            return settings.join(failures,
                                 [&](const auto& options) { return Communicator::from_threads(ranks, rank, options); });
          },
          "ranks"_a, "rank"_a, "failures"_a.none())
      .def(
          "from_all_gather",
          [](const Settings& settings, nb::handle rank, nb::handle size, nb::handle all_gather,
             const Failures* failures) {
            const int own_rank = to_integer(joining, "rank", rank);
            const int job_size = to_integer(joining, "size", size);
            const AllGather gather = [&](auto mine, auto all) { gather_through(all_gather, mine, all); };
            return settings.join(failures, [&](const auto& options) {
              return Communicator::from_all_gather(own_rank, job_size, gather, options);
            });
          },
          "rank"_a.none(), "size"_a.none(), "all_gather"_a, "failures"_a.none());
}

std::optional<Rank> split(Rank& rank, nb::handle color, nb::handle key) {
  const auto group = rank.check_for_all(
      "split", [&] { return color.is_none() ? std::nullopt : std::optional(to_integer("split", "color", color)); });
  const int place = rank.check_for_all("split", [&] { return to_integer("split", "key", key); });
  std::optional<Rank> child;
  rank.use("split", [&](Communicator& comm) {
    if (auto made = comm.split(group, place)) child.emplace(std::move(*made));
  });
  return child;
}

Rank shrink(Rank& rank, nb::handle timeout) {
  const auto wait_limit = to_timeout("shrink", timeout);
  std::optional<Rank> child;
  rank.use("shrink", [&](Communicator& comm) { child.emplace(comm.shrink(wait_limit)); });
  return std::move(child).value();  // NOLINT(bugprone-unchecked-optional-access)
}

}  // namespace

Rank::Rank(Communicator comm)
    : gpu_(comm.gpu()),
      handle_(std::make_shared<peerheap_comm>(peerheap_comm{std::move(comm)})),
      comm_(&handle_->communicator, [handle = handle_](Communicator* it) { const auto leaving = std::move(*it); }) {}

nb::capsule Rank::c_handle() const {
  using Owner = std::shared_ptr<peerheap_comm>;
  auto capsule = nb::steal<nb::capsule>(PyCapsule_New(
      handle_.get(), "peerheap_comm", [](PyObject* self) { delete static_cast<Owner*>(PyCapsule_GetContext(self)); }));
  if (!capsule.is_valid()) throw nb::python_error();
  PyCapsule_SetContext(capsule.ptr(), new Owner(handle_));
  return capsule;
}

void Rank::close() {
  const auto comm = std::exchange(comm_, nullptr);
  // The call that a signal handler has interrupted goes on, and lets go last. A parent's calls never end in its child.
  if (!comm || inside_own_handler() || fork_generation_ != os::fork_generation()) return;
  run_without_gil([&] {
    if (!os::poll_unless_interrupted([&] { return comm.use_count() == 1; }))
      return detail::context_of(*comm).give_up("close");
    std::atomic_thread_fence(std::memory_order_acquire);
    comm->close();
  });
}

void bind_life(nb::module_& module, RankClass& rank) {
  bind_joining(module);
  rank.def_prop_ro("rank", [](const Rank& self) { return self.open("rank")->rank(); })
      .def_prop_ro("size", [](const Rank& self) { return self.open("size")->size(); })
      .def_prop_ro("machines",
                   [](const Rank& self) {
                     const auto comm = self.open("machines");
                     std::vector<int> all(static_cast<std::size_t>(comm->size()));
                     for (int peer = 0; int& machine : all) machine = comm->machine_of(peer++);
                     return all;
                   })
      .def_prop_ro("gpu", &Rank::gpu)
      .def_prop_ro("memory", [](const Rank& self) { return to_string(self.open("memory")->memory()); })
      .def_prop_ro("closed", &Rank::closed)
      .def("split", &split, "color"_a.none(), "key"_a.none())
      .def("shrink", &shrink, "timeout"_a.none())
      .def("c_handle", &Rank::c_handle, nb::sig("def c_handle(self) -> object"))
      .def("check", [](Rank& self) { self.use("check", [](const Communicator& comm) { comm.check(); }); })
      .def("abort", [](Rank& self) { self.use("abort", [](Communicator& comm) { comm.abort(); }); })
      .def(
          "set_timeout",
          [](const Rank& self, nb::handle timeout) {
            const auto given = to_timeout("set_timeout", timeout);
            if (!given) refuse_type("set_timeout", "timeout", timeout, "a number of seconds");
            self.open("set_timeout")->set_timeout(*given);
          },
          "timeout"_a.none())
      .def("close", &Rank::close)
      .def("drop", &Rank::drop)
      .def(
          "finish",
          [](Rank& self, Stream stream) {
            self.use("exit", [&](Communicator& comm) {
              detail::Context& context = detail::context_of(comm);
              context.executor().synchronize(to_stream(stream));
              context.finish();
              context.watchdog().conclude();
            });
          },
          "stream"_a.none())
      .def(
          "refuse_on_all_ranks",
          [](Rank& self, const char* operation, const char* message) {
            self.check_for_all(operation, [&] { throw InvalidArgument(message); });
          },
          "operation"_a, "message"_a);
}

}  // namespace peerheap::python
