// The check that a dead rank is named. It takes a job of its own, since a launcher would end the whole of the check's.
#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <iostream>
#include <thread>

#include "base/os/fd.hpp"
#include "base/text.hpp"
#include "check/parts.hpp"
#include "peerheap/peerheap.hpp"
#include "support/hosts.hpp"

namespace peerheap::tool {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view start_mark = "loss is due\n";
constexpr std::string_view answer_mark = "loss: ";
constexpr double promised_ms = 1000;

/// Its standard output and standard error. It is killed after a minute.
std::string output_of(std::vector<std::string> command) {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) os::throw_system_error("cannot create a pipe");
  const os::Fd reading(ends[0]);
  os::Fd writing(ends[1]);
  std::vector<char*> arguments(command.size() + 1);
  std::ranges::transform(command, arguments.begin(), [](std::string& word) { return word.data(); });
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) posix_spawn_file_actions_adddup2(&actions, ends[1], stream);
  pid_t pid = 0;
  const int error = ::posix_spawnp(&pid, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw Error("cannot start a job: " + std::generic_category().message(error));
  writing = os::Fd();

  std::string output;
  std::array<char, 4096> chunk{};
  const auto deadline = os::Clock::now() + 60s;
  for (pollfd readable{reading.get(), POLLIN, 0}; os::Clock::now() < deadline;) {
    if (::poll(&readable, 1, 100) <= 0) continue;
    const ssize_t count = ::read(reading.get(), chunk.data(), chunk.size());
    if (count <= 0) break;
    output.append(chunk.data(), static_cast<std::size_t>(count));
  }
  ::kill(pid, SIGKILL);
  TEMP_FAILURE_RETRY(::waitpid(pid, nullptr, 0));
  return output;
}

double now_ms() { return std::chrono::duration<double, std::milli>(os::Clock::now().time_since_epoch()).count(); }

}  // namespace

Finding lose_a_rank(Memory memory) {
  const std::string check = "a rank is killed";
  const std::string program = std::filesystem::read_symlink("/proc/self/exe");
  const std::string output = output_of({"env", text("PEERHEAP_MEMORY=", to_string(memory)), program, "launch", "-n",
                                        "2", "--keep-going", "--", program, losing_command});
  const std::size_t mark = output.find(answer_mark);
  if (output.find(start_mark) == std::string::npos)
    return {check, Outcome::warning, "a second job could not start: " + output.substr(0, output.find('\n'))};
  if (mark == std::string::npos) return {check, Outcome::failed, "the survivor crashed or hung"};
  const std::string answer =
      output.substr(mark + answer_mark.size(), output.find('\n', mark) - mark - answer_mark.size());
  double milliseconds = 0;
  if (!(std::istringstream(answer) >> milliseconds)) return {check, Outcome::failed, answer};
  const std::string detail = text("the survivor named it after ", rounded(milliseconds), " ms");
  if (milliseconds <= promised_ms) return {check, Outcome::passed, detail};
  return {check, Outcome::warning, detail + ", which should take under a second; the machine may be busy"};
}

// The victim has no kernel running when it dies, since under MPS that would harm the GPU's other clients.
int run_losing_rank() {
  auto comm =
      Communicator::from_env({.timeout = 40s, .on_error = [](const Error&) {}, .on_warning = [](const auto&) {}});
  const auto processor = support::Processor::make(comm.gpu());
  barrier(comm, processor->stream());
  comm.synchronize(processor->stream());
  comm.set_timeout(5s);
  const double death_ms = support::most_of_hosts(comm, now_ms() + 200);
  if (comm.rank() == 1) {
    std::this_thread::sleep_for(std::chrono::duration<double, std::milli>(death_ms - now_ms()));
    (void)std::raise(SIGKILL);
  }

  std::cout << start_mark << std::flush;
  std::string answer = "a barrier with a dead rank succeeded";
  try {
    barrier(comm, processor->stream());
    comm.synchronize(processor->stream());
  } catch (const Error& error) {
    const bool is_named = dynamic_cast<const PeerLost*>(&error) != nullptr && error.rank() == 1;
    answer = is_named ? text(now_ms() - death_ms) : text("the survivor did not report a death, but: ", error.what());
  }
  std::cout << text(answer_mark, answer, '\n');
  return 0;
}

}  // namespace peerheap::tool
