// Gloo as a transport. It gets only plain tensors, and copies as bytes, so strides and dtypes work as on one machine.

#include <future>
#include <numeric>
#include <utility>

#include "background.hpp"

namespace peerheap_torch {
namespace {

/// Gloo's own deadline would run from the post, and close the group's connections.
constexpr std::chrono::hours no_deadline{24 * 365};

/// Gloo lets a message be shorter than its receive, so each starts with its size.
constexpr std::int64_t header_bytes = sizeof(std::int64_t);

bool is_ready(const std::shared_future<int>& end) { return end.wait_for(Timeout(0)) == std::future_status::ready; }

class GlooTransport;

struct Transports {
  std::mutex mutex;
  std::vector<std::weak_ptr<GlooTransport>> all;
} transports;

/// Gloo cannot end a wait. So this one polls, and after a failure refuses all calls.
class GlooTransport final : public Transport {
 public:
  explicit GlooTransport(c10::intrusive_ptr<c10d::Backend> gloo)
      : Transport(gloo->getRank(), gloo->getSize(), c10::kCPU), gloo_(std::move(gloo)) {}

  void all_reduce(const Tensor& in, const Tensor& out, peerheap_reduce_op op) override {
    store(out, in);
    Tensors values{flat(out)};
    c10d::AllreduceOptions options;
    if (op == PEERHEAP_MIN) options.reduceOp = c10d::ReduceOp::MIN;
    if (op == PEERHEAP_MAX) options.reduceOp = c10d::ReduceOp::MAX;
    if (op == PEERHEAP_PRODUCT) options.reduceOp = c10d::ReduceOp::PRODUCT;
    run([&] { return gloo_->allreduce(values, options); });
    if (op == PEERHEAP_AVERAGE) out.is_floating_point() ? out.div_(size) : out.div_(size, "trunc");
  }

  void reduce(const Tensor& in, const Tensor& out, peerheap_reduce_op op, int root) override {
    all_reduce(in, rank == root ? out : at::empty_like(in), op);
  }

  void reduce_scatter(const Tensor& in, const Tensor& out, peerheap_reduce_op op, Counts counts) override {
    const Tensor whole = at::empty_like(in);
    all_reduce(in, whole, op);
    store(out, shard_of(whole, rank, counts));
  }

  void broadcast(const Tensor& x, int root) override {
    Tensors values{bytes_of(x)};
    c10d::BroadcastOptions options;
    options.rootRank = root;
    run([&] { return gloo_->broadcast(values, options); });
  }

  void all_gather(const Tensor& in, const Tensor& out, Counts counts) override {
    if (counts.empty()) {
      Tensor whole = bytes_of(out);
      Tensor own = bytes_of(in);
      run([&] { return gloo_->_allgather_base(whole, own); });
      return;
    }
    store(shard_of(out, rank, counts), in);
    for (int root = 0; root < size; ++root) broadcast(shard_of(out, root, counts), root);
  }

  void all_to_all(const Tensor& in, const Tensor& out) override {
    Tensor received = bytes_of(out);
    Tensor sent = bytes_of(in);
    std::vector<std::int64_t> even;
    run([&] { return gloo_->alltoall_base(received, sent, even, even); });
  }

  void barrier() override {
    run([&] { return gloo_->barrier(); });
  }

  std::unique_ptr<Request> post(std::span<const Message> messages) override {
    check();
    if (std::ranges::count(messages, rank, &Message::peer) != 0)
      refuse("send or recv", "a group that spans machines cannot send a CPU tensor to this rank itself");
    auto request = std::make_unique<Posted>(std::static_pointer_cast<GlooTransport>(shared_from_this()));
    for (const Message& message : messages) request->ends.push_back(start(message));
    return request;
  }

  void check() override {
    const std::scoped_lock lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
  }

  void abort() override { fail(make_error(PEERHEAP_PEER_LOST, "abort", "rank ", rank, " aborted the group")); }

  void begin_closing() override {
    std::unique_lock lock(mutex_);
    const auto sends = std::exchange(sends_, {});
    lock.unlock();
    try {
      for (const auto& end : sends) await(end);
    } catch (const std::runtime_error&) {
      note_failure(*this, std::current_exception(), Heard::not_yet);
    }
  }

 private:
  struct Posted final : Request {
    explicit Posted(std::shared_ptr<GlooTransport> owner) : transport(std::move(owner)) {}

    void wait() override {
      for (const auto& end : ends) transport->await(end);
    }

    bool done() override {
      transport->check();
      if (!std::ranges::all_of(ends, is_ready)) return false;
      wait();
      return true;
    }

    int source() override { return transport->await(ends.front()); }

    std::shared_ptr<GlooTransport> transport;
    std::vector<std::shared_future<int>> ends;
  };

  /// Gloo's messages tell of their end only in `wait`, so each has a thread. The result is the sender.
  std::shared_future<int> start(const Message& message) {
    const Tensor payload = bytes_of(message.x);
    Tensors packet{at::empty({header_bytes + payload.numel()}, at::kByte)};
    const Tensor header = packet.front().narrow(0, 0, header_bytes).view(at::kLong);
    const Tensor body = packet.front().narrow(0, header_bytes, payload.numel());
    c10::intrusive_ptr<c10d::Work> work;
    if (message.sends) {
      header.fill_(payload.numel());
      body.copy_(payload);
      work = gloo_->send(packet, message.peer, message.tag);
    } else if (message.peer == PEERHEAP_ANY_SOURCE) {
      work = gloo_->recvAnysource(packet, message.tag);
    } else {
      work = gloo_->recv(packet, message.peer, message.tag);
    }
    std::packaged_task<int()> task([=, sends = message.sends, self = rank] {
      work->wait(no_deadline);
      if (sends) return self;
      if (const auto bytes = header.item<std::int64_t>(); bytes != payload.numel()) {
        throw make_error(PEERHEAP_MISMATCH, "recv", "rank ", self, " expects ", payload.numel(), " bytes, and rank ",
                         work->sourceRank(), " has sent ", bytes);
      }
      const Untracked untracked;
      payload.copy_(body);
      return work->sourceRank();
    });
    auto end = task.get_future().share();
    std::thread([task = std::move(task)]() mutable {
      task();
      run_or_park([&] { task = {}; });
    }).detach();
    const std::scoped_lock lock(mutex_);
    std::erase_if(sends_, is_ready);
    if (message.sends) sends_.push_back(end);
    return end;
  }

  int await(const std::shared_future<int>& end) {
    wait_until([&] { return is_ready(end); });
    return end.get();
  }

  template <class Start>
  void run(const Start& start) {
    check();
    const auto work = start();
    wait_until([&] { return work->isCompleted(); });
    work->wait();
  }

  template <class Ready>
  void wait_until(const Ready& ready) {
    const auto is_over = [&] { return ready() || (check(), false); };
    try {
      if (poll_until(is_over, Clock::now() + timeout())) return;
    } catch (const std::exception&) {
      abort();  // for Ctrl-C: Gloo's call goes on, and would be taken for the next
      throw;
    }
    fail(make_error(PEERHEAP_TIMEOUT, "wait", "rank ", rank, " timed out after ",
                    std::chrono::duration<double>(timeout()).count(), " s in a call on CPU tensors between machines"));
    check();
  }

  void fail(const Error& error) {
    const std::scoped_lock lock(mutex_);
    if (!failure_) failure_ = std::make_exception_ptr(error);
  }

  void apply_timeout(Timeout timeout) override { gloo_->setTimeout(timeout); }

  [[nodiscard]] Tensor shard_of(const Tensor& whole, int owner, Counts counts) const {
    const std::int64_t even = whole.numel() / size;
    if (counts.empty()) return flat(whole).narrow(0, owner * even, even);
    return flat(whole).narrow(0, std::reduce(counts.begin(), counts.begin() + owner), counts.begin()[owner]);
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::mutex mutex_;
  std::exception_ptr failure_;
  std::vector<std::shared_future<int>> sends_;
};

}  // namespace

std::shared_ptr<Transport> make_gloo_transport(c10::intrusive_ptr<c10d::Backend> gloo) {
  auto transport = std::make_shared<GlooTransport>(std::move(gloo));
  const std::scoped_lock lock(transports.mutex);
  std::erase_if(transports.all, [](const auto& it) { return it.expired(); });
  transports.all.push_back(transport);
  return transport;
}

void finish_gloo_sends() {
  std::unique_lock lock(transports.mutex);
  const auto all = transports.all;
  lock.unlock();
  for (const auto& it : all) {
    if (const auto transport = it.lock()) transport->begin_closing();
  }
}

}  // namespace peerheap_torch
