// Gloo as a transport. It gets only plain tensors, and copies as bytes, so strides and dtypes work as on one machine.
#include <future>
#include <numeric>
#include <utility>

#include "transport.hpp"

namespace peerheap_torch {
namespace {

using GlooWorks = std::vector<c10::intrusive_ptr<c10d::Work>>;

/// Gloo's messages tell of their end only in `wait`. So a thread waits for them, once somebody asks.
class GlooRequest final : public Request {
 public:
  GlooRequest(GlooWorks works, int first_peer) : works_(std::move(works)), first_peer_(first_peer) {}

  void wait() override {
    std::packaged_task<void()> task = take_task();
    if (task.valid()) task();
    end_.get();
  }

  bool done() override {
    if (std::packaged_task<void()> task = take_task(); task.valid()) std::thread(std::move(task)).detach();
    if (end_.wait_for(Timeout(0)) != std::future_status::ready) return false;
    end_.get();
    return true;
  }

  int source() override {
    wait();
    return first_peer_ == PEERHEAP_ANY_SOURCE ? works_.front()->sourceRank() : first_peer_;
  }

 private:
  std::packaged_task<void()> take_task() {
    const std::scoped_lock lock(mutex_);
    return std::move(task_);
  }

  GlooWorks works_;
  int first_peer_;
  std::mutex mutex_;
  std::packaged_task<void()> task_{[works = works_] {
    for (const auto& work : works) work->wait();
  }};
  std::shared_future<void> end_ = task_.get_future().share();
};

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
    gloo_->allreduce(values, options)->wait();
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
    gloo_->broadcast(values, options)->wait();
  }

  void all_gather(const Tensor& in, const Tensor& out, Counts counts) override {
    if (counts.empty()) {
      Tensor whole = bytes_of(out);
      Tensor own = bytes_of(in);
      gloo_->_allgather_base(whole, own)->wait();
      return;
    }
    store(shard_of(out, rank, counts), in);
    for (int root = 0; root < size; ++root) broadcast(shard_of(out, root, counts), root);
  }

  void all_to_all(const Tensor& in, const Tensor& out) override {
    Tensor received = bytes_of(out);
    Tensor sent = bytes_of(in);
    std::vector<std::int64_t> even;
    gloo_->alltoall_base(received, sent, even, even)->wait();
  }

  void barrier() override { gloo_->barrier()->wait(); }

  std::unique_ptr<Request> post(std::span<const Message> messages) override {
    GlooWorks works;
    for (const auto& [sends, x, peer, tag] : messages) {
      if (peer == rank)
        refuse("send or recv", "a group that spans machines cannot send a CPU tensor to this rank itself");
      Tensors values{bytes_of(x)};
      if (sends) {
        works.push_back(gloo_->send(values, peer, tag));
      } else {
        works.push_back(peer == PEERHEAP_ANY_SOURCE ? gloo_->recvAnysource(values, tag)
                                                    : gloo_->recv(values, peer, tag));
      }
    }
    return std::make_unique<GlooRequest>(std::move(works), messages.empty() ? rank : messages.front().peer);
  }

  void abort() override { gloo_->abort(); }

 private:
  void apply_timeout(Timeout timeout) override { gloo_->setTimeout(timeout); }

  [[nodiscard]] Tensor shard_of(const Tensor& whole, int owner, Counts counts) const {
    const std::int64_t even = whole.numel() / size;
    if (counts.empty()) return flat(whole).narrow(0, owner * even, even);
    return flat(whole).narrow(0, std::reduce(counts.begin(), counts.begin() + owner), counts.begin()[owner]);
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
};

}  // namespace

std::shared_ptr<Transport> make_gloo_transport(c10::intrusive_ptr<c10d::Backend> gloo) {
  return std::make_shared<GlooTransport>(std::move(gloo));
}

}  // namespace peerheap_torch
