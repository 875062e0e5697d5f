// One thread reads all sockets all the time. That is how a death is seen at once: the kernel closes the sockets of a
// process however it ends.
#include <poll.h>
#include <sys/eventfd.h>

#include <thread>

#include "base/os/process.hpp"
#include "bootstrap/transport.hpp"

namespace peerheap::bootstrap {
namespace {

class SocketTransport final : public Transport {
 public:
  SocketTransport(std::uint64_t job, std::vector<os::Socket> peers)
      : Transport(job), peers_(std::move(peers)), stop_(eventfd(0, EFD_CLOEXEC)) {
    if (!stop_) os::throw_system_error("cannot create an eventfd");
    reader_ = os::start_thread("peerheap-socket", [this] { read_all(); });
  }

  SocketTransport(const SocketTransport&) = delete;
  SocketTransport& operator=(const SocketTransport&) = delete;

  ~SocketTransport() override {
    eventfd_write(stop_.get(), 1);
    reader_.join();
  }

  Mailbox& mailbox() override { return mailbox_; }

  void send(int peer, const Message& message, os::Clock::time_point deadline) override {
    const std::string bytes = message.encode();
    const os::Socket& socket = peers_.at(static_cast<std::size_t>(peer));
    os::poll_until([&] {
      return socket.send(bytes, message.fd ? message.fd->get() : -1) != os::Io::again || os::Clock::now() >= deadline;
    });
  }

 private:
  void read_all() {
    std::vector<pollfd> watched;
    watched.reserve(peers_.size() + 1);
    for (const auto& peer : peers_) watched.push_back({peer.fd(), POLLIN, 0});
    watched.push_back({stop_.get(), POLLIN, 0});
    while (watched.back().revents == 0) {
      if (::poll(watched.data(), watched.size(), -1) < 0) continue;
      for (std::size_t peer = 0; peer < peers_.size(); ++peer) {
        if (watched[peer].revents == 0 || read_one(peer)) continue;
        watched[peer].fd = -1;
        mailbox_.disconnect(static_cast<int>(peer));
      }
    }
  }

  /// Returns false if the connection is over.
  bool read_one(std::size_t peer) {
    std::string bytes;
    os::Fd fd;
    const os::Io outcome = peers_[peer].receive(bytes, fd);
    if (outcome != os::Io::done) return outcome == os::Io::again;
    try {
      Message message = Message::decode(bytes);
      if (fd) message.fd = std::make_shared<const os::Fd>(std::move(fd));
      mailbox_.deliver(static_cast<int>(peer), std::move(message));
      return true;
    } catch (const Error&) {
      return false;
    }
  }

  std::vector<os::Socket> peers_;
  os::Fd stop_;
  Mailbox mailbox_;
  std::thread reader_;
};

}  // namespace

std::shared_ptr<Transport> make_socket_transport(std::uint64_t job, std::vector<os::Socket> peers) {
  return std::make_shared<SocketTransport>(job, std::move(peers));
}

}  // namespace peerheap::bootstrap
