#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include "base/os/fd.hpp"

namespace peerheap::tool {

/// A free TCP port for a rank to listen on. It is bound here but not opened, so the system gives it to nobody else who
/// asks for any port, and a server that names it and sets SO_REUSEADDR, as PyTorch's store does, gets it.
class ReservedPort {
 public:
  ReservedPort() : socket_(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
    const int on = 1;
    sockaddr_in address{};
    address.sin_family = AF_INET;
    auto* name = reinterpret_cast<sockaddr*>(&address);
    socklen_t length = sizeof(address);
    if (::bind(socket_.get(), name, length) == 0 && ::getsockname(socket_.get(), name, &length) == 0 &&
        ::setsockopt(socket_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) == 0)
      number_ = ntohs(address.sin_port);
  }

  [[nodiscard]] int number() const { return number_; }

 private:
  os::Fd socket_;
  int number_ = 29500;  // PyTorch's default, for a sandbox without TCP, where other programs must still start
};

}  // namespace peerheap::tool
