#include "base/os/process.hpp"

#include <pthread.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <random>

#include "base/os/fd.hpp"
#include "base/text.hpp"
#include "peerheap/errors.hpp"

namespace peerheap::os {

unsigned fork_generation() noexcept {
  static std::atomic<unsigned> generation = 0;
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++generation; });
  return generation.load(std::memory_order_relaxed);
}

std::thread start_thread(const char* name, std::function<void()> body) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread thread;
  int failure = 0;
  try {
    thread = std::thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      body();
    });
  } catch (const std::system_error& error) {
    failure = error.code().value();
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (failure != 0) throw_system_error("cannot start a thread", failure);
  return thread;
}

std::string random_token() {
  std::random_device source("/dev/urandom");
  std::string token(32, '0');
  for (char& digit : token) digit = "0123456789abcdef"[source() % 16];
  return token;
}

const std::string& process_token() {
  struct Token {
    std::string value = random_token();
  };
  return per_process<Token>().value;
}

std::string machine_token() {
  std::string token;
  if (std::ifstream("/proc/sys/kernel/random/boot_id") >> token) return token;
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string namespace_id(const std::string& kind) {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self/ns/" + kind, ignored);
}

std::string cpu_model() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    if (line.starts_with("model name") && line.find(": ") != std::string::npos) return line.substr(line.find(": ") + 2);
  }
  return "CPU";
}

std::optional<std::string> env(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): the library sets only NCCL_COMM_ID
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::optional<int> env_integer(const char* name, int least, int most) {
  const auto value = env(name);
  if (!value) return std::nullopt;
  int number = 0;
  const char* end = value->data() + value->size();
  const auto [stop, error] = std::from_chars(value->data(), end, number);
  if (error != std::errc() || stop != end || number < least || number > most) {
    throw InvalidArgument(text(name, " is \"", *value, "\", and must be a whole number from ", least, " to ", most));
  }
  return number;
}

}  // namespace peerheap::os
