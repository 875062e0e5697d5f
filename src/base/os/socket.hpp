// Unix sockets that keep message boundaries, carry descriptors, and never block.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "base/os/fd.hpp"

namespace peerheap::os {

/// A name in the abstract namespace, which leaves nothing behind, or a file in `directory` if that is not empty.
struct SocketAddress {
  std::string directory;
  std::string name;
};

enum class Io : std::uint8_t { done, again, closed };

/// A forked child does not keep these open, so that it cannot hide its parent's death.
class Socket {
 public:
  static constexpr std::size_t message_limit = std::size_t{48} * 1024;

  Socket() = default;
  Socket(Socket&& other) noexcept { *this = std::move(other); }
  Socket& operator=(Socket&& other) noexcept;
  ~Socket();

  /// Gives nothing if a live socket has that address.
  static std::optional<Socket> listen(const SocketAddress& address);

  /// These give nothing if nobody is there yet, or if the other end belongs to another user.
  static std::optional<Socket> connect(const SocketAddress& address);
  [[nodiscard]] std::optional<Socket> accept() const;

  /// The names in the abstract namespace that start so.
  static std::set<std::string> abstract_names(const std::string& prefix);

  /// The process at the other end, or 0 if it is in another PID namespace.
  [[nodiscard]] int peer_process() const;

  [[nodiscard]] Io send(std::string_view message, int attached = -1) const;

  /// A message that is too long closes the connection. A descriptor that this process has no room for is left out.
  [[nodiscard]] Io receive(std::string& message, Fd& attached) const;

  [[nodiscard]] int fd() const noexcept { return fd_; }
  explicit operator bool() const noexcept { return fd_ >= 0; }

 private:
  template <class Open>
  static Socket adopt(Open open);
  static Socket create();
  [[nodiscard]] bool peer_is_this_user() const;

  int fd_ = -1;
  unsigned generation_ = 0;
  std::string file_;  // to remove when a listener closes
};

}  // namespace peerheap::os
