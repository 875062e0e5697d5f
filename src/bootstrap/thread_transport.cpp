#include "bootstrap/transport.hpp"

#include "base/text.hpp"

namespace peerheap::detail {
namespace {

class ThreadTransport final : public bootstrap::Transport {
 public:
  ThreadTransport(std::uint64_t job, std::shared_ptr<ThreadHub> hub, int rank)
      : Transport(job), hub_(std::move(hub)), rank_(rank) {}

  bootstrap::Mailbox& mailbox() override { return hub_->mailbox(rank_); }

  void send(int peer, const bootstrap::Message& message, os::Clock::time_point /*deadline*/) override {
    hub_->mailbox(peer).deliver(rank_, message);
  }

 private:
  std::shared_ptr<ThreadHub> hub_;
  int rank_;
};

}  // namespace

std::shared_ptr<bootstrap::Transport> ThreadHub::join(int rank) {
  if (bootstrap::contains(joined_.fetch_or(bootstrap::only(rank)), rank)) {
    throw InvalidArgument(
        text("from_threads: rank ", rank, " has joined these ThreadRanks already; each serves one communicator"));
  }
  return std::make_shared<ThreadTransport>(job_, shared_from_this(), rank);
}

}  // namespace peerheap::detail
