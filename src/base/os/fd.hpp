#pragma once

#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>
#include <utility>

#include "peerheap/errors.hpp"

namespace peerheap::os {

/// Owns a file descriptor.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) noexcept : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd() {
    if (fd_ >= 0) ::close(fd_);
  }

  [[nodiscard]] int get() const noexcept { return fd_; }
  explicit operator bool() const noexcept { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

[[noreturn]] inline void throw_system_error(const char* what, int code = errno) {
  const std::string message = what + (": " + std::generic_category().message(code));
  if (code == ENOMEM || code == ENOSPC) throw OutOfMemory(message);
  throw Error(code == EMFILE ? message + "; raise the limit with `ulimit -n`" : message);
}

}  // namespace peerheap::os
