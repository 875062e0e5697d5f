#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <thread>

namespace peerheap::os {

/// Goes up by one in the child of a fork. An object made under another value belongs to the parent.
unsigned fork_generation() noexcept;

/// The process's one T. It is never destroyed, since threads may use it during exit, and a forked child gets a new one.
template <class T>
T& per_process() {
  struct Slot {
    unsigned generation;
    Slot* inherited;
    T value{};
  };
  static std::atomic<Slot*> current = nullptr;
  Slot* slot = current;
  while (slot == nullptr || slot->generation != fork_generation()) {
    auto* fresh = new Slot{fork_generation(), slot};
    if (current.compare_exchange_strong(slot, fresh)) return fresh->value;
    delete fresh;
  }
  return slot->value;
}

/// Starts a named thread that takes no signals, so that the program's own threads get them.
std::thread start_thread(const char* name, std::function<void()> body);

/// 128 random bits, in hexadecimal.
std::string random_token();

/// Tells this process from all others, across PID namespaces too.
const std::string& process_token();

/// Tells this machine from all others.
std::string machine_token();

/// Tells this process's namespace of a kind, such as "net", from the machine's others.
std::string namespace_id(const std::string& kind);

/// The processor's name, as Linux gives it.
std::string cpu_model();

/// An environment variable; an empty one counts as unset.
std::optional<std::string> env(const char* name);

/// Throws InvalidArgument, naming the variable, unless it is a whole number from `least` to `most`.
std::optional<int> env_integer(const char* name, int least, int most);

}  // namespace peerheap::os
