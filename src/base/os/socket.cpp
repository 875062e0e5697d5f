#include "base/os/socket.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstring>
#include <fstream>
#include <mutex>

#include "base/os/process.hpp"
#include "base/os/wait.hpp"
#include "base/text.hpp"

namespace peerheap::os {
namespace {

struct OpenSockets {
  std::mutex mutex;
  std::set<int> fds;
};

OpenSockets& open_sockets() {
  static OpenSockets* const sockets = [] {
    pthread_atfork([] { open_sockets().mutex.lock(); }, [] { open_sockets().mutex.unlock(); },
                   [] {
                     for (const int fd : open_sockets().fds) ::close(fd);
                     open_sockets().fds.clear();
                     open_sockets().mutex.unlock();
                   });
    return new OpenSockets;
  }();
  return *sockets;
}

/// A directory is reached through a descriptor, because its path may be longer than a socket's address.
class Resolved {
 public:
  explicit Resolved(const SocketAddress& address) {
    std::string path = '\0' + address.name;
    if (!address.directory.empty()) {
      directory_ = Fd(::open(address.directory.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
      if (const int code = errno; !directory_) {
        throw_system_error(text("cannot open the socket directory ", address.directory).c_str(), code);
      }
      path = text("/proc/self/fd/", directory_.get(), '/', address.name);
    }
    raw_.sun_family = AF_UNIX;
    length_ =
        static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + path.copy(raw_.sun_path, sizeof(raw_.sun_path) - 1));
  }

  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&raw_); }
  [[nodiscard]] socklen_t length() const { return length_; }

 private:
  Fd directory_;
  sockaddr_un raw_{};
  socklen_t length_ = 0;
};

struct Envelope {
  iovec data;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};

  msghdr header(bool with_control) {
    msghdr result{};
    result.msg_iov = &data;
    result.msg_iovlen = 1;
    result.msg_control = with_control ? control.data() : nullptr;
    result.msg_controllen = with_control ? CMSG_LEN(sizeof(int)) : 0;
    return result;
  }
};

/// The lock is given back by a call, since closing would leave it with a child that was forked meanwhile.
std::shared_ptr<Fd> lock_folder(const std::string& path) {
  const std::shared_ptr<Fd> folder(new Fd(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)), [](Fd* locked) {
    ::flock(locked->get(), LOCK_UN);
    delete locked;
  });
  poll_for(std::chrono::seconds(5),
           [&] { return ::flock(folder->get(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK; });
  return folder;
}

ucred credentials_of_peer(int socket) {
  ucred peer{};
  socklen_t length = sizeof(peer);
  if (::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0) peer.uid = static_cast<uid_t>(-1);
  return peer;
}

}  // namespace

template <class Open>
Socket Socket::adopt(Open open) {
  Socket socket;
  socket.generation_ = fork_generation();
  const std::scoped_lock lock(open_sockets().mutex);
  socket.fd_ = open();
  if (socket) {
    open_sockets().fds.insert(socket.fd_);
  } else if (errno != EAGAIN && errno != ECONNABORTED && errno != EINTR) {
    throw_system_error("cannot open a socket");
  }
  return socket;
}

Socket Socket::create() {
  return adopt([] { return ::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
}

Socket& Socket::operator=(Socket&& other) noexcept {
  std::swap(fd_, other.fd_);
  std::swap(generation_, other.generation_);
  std::swap(file_, other.file_);
  return *this;
}

Socket::~Socket() {
  if (fd_ < 0 || generation_ != fork_generation()) return;
  if (!file_.empty()) ::unlink(file_.c_str());
  const std::scoped_lock lock(open_sockets().mutex);
  open_sockets().fds.erase(fd_);
  ::close(fd_);
}

std::optional<Socket> Socket::listen(const SocketAddress& address) {
  const Resolved resolved(address);
  const std::string file = address.directory.empty() ? "" : address.directory + '/' + address.name;
  // Otherwise two callers could each take the other's new file for a stale one.
  const auto lock = file.empty() ? nullptr : lock_folder(address.directory);
  if (!file.empty() && !connect(address)) ::unlink(file.c_str());  // left by a rank that was killed while it joined
  Socket socket = create();
  if (::bind(socket.fd_, resolved.get(), resolved.length()) != 0) {
    if (errno == EADDRINUSE) return std::nullopt;
    throw_system_error("cannot bind a socket");
  }
  socket.file_ = file;
  if (::listen(socket.fd_, SOMAXCONN) != 0) throw_system_error("cannot listen on a socket");
  return socket;
}

std::optional<Socket> Socket::connect(const SocketAddress& address) {
  const Resolved resolved(address);
  Socket socket = create();
  if (::connect(socket.fd_, resolved.get(), resolved.length()) != 0 || !socket.peer_is_this_user()) return std::nullopt;
  return socket;
}

std::optional<Socket> Socket::accept() const {
  Socket socket = adopt([this] { return ::accept4(fd_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
  if (!socket || !socket.peer_is_this_user()) return std::nullopt;
  return socket;
}

bool Socket::peer_is_this_user() const { return credentials_of_peer(fd_).uid == ::geteuid(); }

int Socket::peer_process() const { return credentials_of_peer(fd_).pid; }

std::set<std::string> Socket::abstract_names(const std::string& prefix) {
  std::ifstream table("/proc/self/net/unix");
  if (!table) throw_system_error("cannot read /proc/self/net/unix");
  std::set<std::string> names;
  for (std::string word; table >> word;) {
    if (word.starts_with('@' + prefix)) names.insert(word.substr(1));
  }
  return names;
}

Io Socket::send(std::string_view message, int attached) const {
  Envelope envelope{{const_cast<char*>(message.data()), message.size()}};
  const msghdr header = envelope.header(attached >= 0);
  if (cmsghdr* control = CMSG_FIRSTHDR(&header)) {
    control->cmsg_level = SOL_SOCKET;
    control->cmsg_type = SCM_RIGHTS;
    control->cmsg_len = CMSG_LEN(sizeof(int));
    std::memcpy(CMSG_DATA(control), &attached, sizeof(int));
  }
  if (::sendmsg(fd_, &header, MSG_NOSIGNAL) >= 0) return Io::done;
  // The kernel limits the descriptors that a user has in flight. That passes as the peers take them.
  if (errno == EAGAIN || errno == EINTR || errno == ETOOMANYREFS || errno == ENOBUFS) return Io::again;
  if (errno == EPIPE || errno == ECONNRESET || errno == ENOTCONN) return Io::closed;
  throw_system_error("cannot send to a peer");
}

Io Socket::receive(std::string& message, Fd& attached) const {
  std::array<char, message_limit> bytes;
  Envelope envelope{{bytes.data(), bytes.size()}};
  msghdr header = envelope.header(true);
  ssize_t length = ::recvmsg(fd_, &header, MSG_CMSG_CLOEXEC);
  // A peer that closed with unread messages causes one reset, ahead of whatever it sent before.
  if (length < 0 && errno == ECONNRESET) length = ::recvmsg(fd_, &header, MSG_CMSG_CLOEXEC);
  if (length < 0) return errno == EAGAIN || errno == EINTR ? Io::again : Io::closed;

  int fd = -1;
  const cmsghdr* control = CMSG_FIRSTHDR(&header);
  if (control != nullptr && control->cmsg_type == SCM_RIGHTS && control->cmsg_len == CMSG_LEN(sizeof(int))) {
    std::memcpy(&fd, CMSG_DATA(control), sizeof(int));
  }
  attached = Fd(fd);
  if (length == 0 || (header.msg_flags & MSG_TRUNC) != 0) return Io::closed;
  message.assign(bytes.data(), static_cast<std::size_t>(length));
  return Io::done;
}

}  // namespace peerheap::os
