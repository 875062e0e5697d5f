// A communicator of the C API as a transport.
#include <c10/core/impl/VirtualGuardImpl.h>

#include <utility>

#include "transport.hpp"

namespace peerheap_torch {
namespace {

/// From here on, waking more threads costs little beside an all-reduce on the CPU.
constexpr std::size_t threaded_bytes = 1 << 20;

/// A tensor's elements as the C API counts them.
struct Elements {
  explicit Elements(const Tensor& x)
      : dtype(dtype_of(x.scalar_type())),
        scale(dtype == PEERHEAP_BYTE ? x.itemsize() : 1),
        count(static_cast<std::size_t>(x.numel()) * scale) {}

  [[nodiscard]] std::vector<std::size_t> scaled(Transport::Counts counts) const {
    std::vector<std::size_t> all;
    for (const std::int64_t each : counts) all.push_back(static_cast<std::size_t>(each) * scale);
    return all;
  }

  peerheap_dtype dtype;
  std::size_t scale;
  std::size_t count;
};

class PeerheapTransport final : public Transport {
 public:
  PeerheapTransport(peerheap_comm* comm, const peerheap_comm_info& info, std::shared_ptr<void> owner, int cpu_threads)
      : Transport(
            info.rank, info.size,
            info.gpu < 0 ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(info.gpu))),
        comm_(comm),
        owner_(std::move(owner)),
        cpu_threads_(cpu_threads) {}

  void all_reduce(const Tensor& in, const Tensor& out, peerheap_reduce_op op) override {
    const Elements it(in);
    const bool threaded = device.is_cpu() && in.nbytes() >= threaded_bytes;
    const peerheap_collective_options options{PEERHEAP_ALGORITHM_AUTOMATIC, threaded ? cpu_threads_ : 0};
    call("all_reduce", peerheap_all_reduce, in.const_data_ptr(), out.data_ptr(), it.count, it.dtype, op, stream(),
         &options);
  }

  void reduce(const Tensor& in, const Tensor& out, peerheap_reduce_op op, int root) override {
    const Elements it(in);
    call("reduce", peerheap_reduce, in.const_data_ptr(), out.data_ptr(), it.count, it.dtype, op, root, stream(),
         nullptr);
  }

  void reduce_scatter(const Tensor& in, const Tensor& out, peerheap_reduce_op op, Counts counts) override {
    const Elements it(out);
    const auto run = [&](auto function, auto sizes) {
      call("reduce_scatter", function, in.const_data_ptr(), out.data_ptr(), sizes, it.dtype, op, stream(), nullptr);
    };
    counts.empty() ? run(peerheap_reduce_scatter, it.count) : run(peerheap_reduce_scatter_v, it.scaled(counts).data());
  }

  void broadcast(const Tensor& x, int root) override {
    const Elements it(x);
    call("broadcast", peerheap_broadcast, x.data_ptr(), it.count, it.dtype, root, stream(), nullptr);
  }

  void all_gather(const Tensor& in, const Tensor& out, Counts counts) override {
    const Elements it(in);
    const auto run = [&](auto function, auto sizes) {
      call("all_gather", function, in.const_data_ptr(), out.data_ptr(), sizes, it.dtype, stream(), nullptr);
    };
    counts.empty() ? run(peerheap_all_gather, it.count) : run(peerheap_all_gather_v, it.scaled(counts).data());
  }

  void all_to_all(const Tensor& in, const Tensor& out) override {
    const Elements it(in);
    call("all_to_all", peerheap_all_to_all, in.const_data_ptr(), out.data_ptr(),
         it.count / static_cast<std::size_t>(size), it.dtype, stream(), nullptr);
  }

  void barrier() override { call("barrier", peerheap_barrier, stream()); }

  std::unique_ptr<Request> post(std::span<const Message> messages) override {
    std::vector<peerheap_message> all;
    all.reserve(messages.size());
    for (const auto& [sends, x, peer, tag] : messages) {
      const Elements it(x);
      all.push_back(
          {sends ? PEERHEAP_SEND : PEERHEAP_RECV, x.data_ptr(), it.count, it.dtype, peer, tag, false, false, nullptr});
    }
    auto request = std::make_unique<Posted>(std::static_pointer_cast<PeerheapTransport>(shared_from_this()));
    call("batch", peerheap_batch, all.data(), all.size(), stream(), &request->handle);
    return request;
  }

  void check() override {
    if (const Use use(*this, "check"); use.state == State::open) check_status(peerheap_comm_check(comm_));
  }

  void synchronize() override {
    const Use use(*this, "synchronize");
    if (use.state == State::open) wait_in([&] { return peerheap_comm_synchronize(comm_, stream()); });
  }

  void abort() override {
    ++users_;
    if (state_ == State::open) peerheap_comm_abort(comm_);
    --users_;
  }

  void begin_closing() override {
    state_ = State::closing;
    poll_until([this] { return users_ == 0; });
  }

  void finish_closing() override { state_ = State::closed; }
  [[nodiscard]] bool is_interrupted() const override { return in_use_here == this; }

 private:
  enum class State : std::uint8_t { open, closing, closed };

  /// Keeps `begin_closing` waiting. It is no lock, because a thread that has the GIL must never wait for one that is
  /// closing. Either this sees the new state, or that sees the count.
  struct Use {
    Use(PeerheapTransport& used, const char* operation) : transport(used) {
      if (outer == &used) refuse(operation, "a signal handler cannot use the group whose wait it has interrupted");
      in_use_here = &used;
      ++used.users_;
      state = used.state_;
    }

    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;

    ~Use() {
      --transport.users_;
      in_use_here = outer;
    }

    PeerheapTransport& transport;
    const PeerheapTransport* outer = in_use_here;
    State state;
  };

  struct Posted final : Request {
    explicit Posted(std::shared_ptr<PeerheapTransport> owner) : transport(std::move(owner)) {}
    Posted(const Posted&) = delete;
    Posted& operator=(const Posted&) = delete;
    ~Posted() override { peerheap_request_destroy(handle); }

    void wait() override {
      unless_closing([this] { return peerheap_request_wait(handle, transport->stream()); });
    }

    bool done() override {
      bool result = false;
      if (const Use use(*transport, "is_completed"); use.state != State::closing)
        check_status(peerheap_request_done(handle, &result));
      return result;
    }

    int source() override {
      int result = 0;
      unless_closing([&] { return peerheap_request_source(handle, 0, &result); });
      return result;
    }

    template <class Function>
    void unless_closing(const Function& function) {
      poll_until([&] {
        const Use use(*transport, "wait");
        if (use.state != State::closing) transport->wait_in(function);
        return use.state != State::closing;
      });
    }

    std::shared_ptr<PeerheapTransport> transport;
    peerheap_request* handle = nullptr;
  };

  void apply_timeout(Timeout timeout) override { call("set_timeout", peerheap_comm_set_timeout, timeout.count()); }

  [[nodiscard]] peerheap_stream stream() const {
    if (device.is_cpu()) return nullptr;
    return static_cast<peerheap_stream>(c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(device).native_handle());
  }

  template <class Function, class... Arguments>
  void call(const char* operation, Function function, Arguments... arguments) {
    const Use use(*this, operation);
    if (use.state != State::open) refuse(operation, "the process group has been destroyed");
    wait_in([&] { return function(comm_, arguments...); });
  }

  /// Lets Python's signal handlers run while `function` waits. If one raises on the CPU, the communicator fails, since
  /// nothing else ends an operation that runs on this thread.
  template <class Function>
  void wait_in(const Function& function) {
    struct Wait {
      const Function& body;
      PeerheapTransport& transport;
      std::exception_ptr raised;
    } wait{function, *this, nullptr};
    const auto should_stop = [](void* user) {
      Wait& it = *static_cast<Wait*>(user);
      it.raised = run_signal_handlers();
      if (it.raised && it.transport.device.is_cpu()) peerheap_comm_abort(it.transport.comm_);
      return it.raised != nullptr;
    };
    const peerheap_status status =
        peerheap_run_interruptibly([](void* user) { return static_cast<Wait*>(user)->body(); }, should_stop, &wait);
    if (wait.raised) std::rethrow_exception(wait.raised);
    check_status(status);
  }

  static inline thread_local const PeerheapTransport* in_use_here = nullptr;

  peerheap_comm* comm_;
  std::shared_ptr<void> owner_;
  int cpu_threads_;
  std::atomic<int> users_ = 0;
  std::atomic<State> state_ = State::open;
};

}  // namespace

peerheap_dtype dtype_of(at::ScalarType type) {
  switch (type) {
    case at::kHalf: return PEERHEAP_FLOAT16;
    case at::kBFloat16: return PEERHEAP_BFLOAT16;
    case at::kFloat: return PEERHEAP_FLOAT32;
    case at::kDouble: return PEERHEAP_FLOAT64;
    case at::kInt: return PEERHEAP_INT32;
    case at::kLong: return PEERHEAP_INT64;
    default: return PEERHEAP_BYTE;
  }
}

std::shared_ptr<Transport> make_peerheap_transport(peerheap_comm* comm, std::shared_ptr<void> owner, int cpu_threads) {
  peerheap_comm_info info{};
  check_status(peerheap_comm_get_info(comm, &info));
  return std::make_shared<PeerheapTransport>(comm, info, std::move(owner), cpu_threads);
}

}  // namespace peerheap_torch
