// Ranks stay in the launcher's process group, so that a terminal treats the job as one program and a debugger's prompt
// works. The launcher adopts their orphans, and the kernel kills the ranks if the launcher itself is killed.
#include "launch.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <iostream>
#include <map>
#include <optional>
#include <sstream>

#include "base/os/ancestry.hpp"
#include "base/os/fd.hpp"
#include "base/os/process.hpp"
#include "base/os/wait.hpp"
#include "base/text.hpp"
#include "bootstrap/join.hpp"
#include "reserved_port.hpp"

namespace peerheap::tool {
namespace {

using os::Clock;

void say(const std::string& message) { std::cerr << "peerheap launch: " + message + '\n'; }

std::vector<pid_t> children() {
  std::vector<pid_t> found;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    pid_t pid = 0;
    if (std::istringstream(entry.path().filename()) >> pid && os::parent_of(pid) == ::getpid()) found.push_back(pid);
  }
  return found;
}

std::vector<char*> null_terminated(const std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(),
                         [](const std::string& word) { return const_cast<char*>(word.c_str()); });
  return pointers;
}

class Launcher {
 public:
  explicit Launcher(const LaunchOptions& options) : options_(options) {
    sigemptyset(&handled_);
    for (const int number : {SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2}) {
      struct sigaction action{};
      sigaction(number, nullptr, &action);
      if (number == SIGCHLD || action.sa_handler != SIG_IGN) sigaddset(&handled_, number);  // respects nohup
    }
    (void)std::signal(SIGCHLD, SIG_DFL);
    pthread_sigmask(SIG_BLOCK, &handled_, &original_);
    ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  }

  int run() {
    for (int rank = 0; rank < options_.ranks; ++rank) start(rank);
    while (!ranks_.empty()) {
      take_signal();
      reap();
      if (Clock::now() < deadline_ || ranks_.empty()) continue;
      say(text(next_signal_ == SIGTERM ? "ending " : "killing ", ranks_.size(),
               " remaining rank(s); --keep-going lets survivors live"));
      tell_ranks(SIGCONT);
      tell_ranks(std::exchange(next_signal_, SIGKILL));
      deadline_ = after_grace();
    }
    end_orphans();
    return status_;
  }

 private:
  [[nodiscard]] std::vector<std::string> variables_of(int rank) const {
    std::vector<std::string> settings{"PEERHEAP_JOB=" + job_, text("PEERHEAP_RANK=", rank),
                                      text("PEERHEAP_SIZE=", options_.ranks)};
    int local_rank = rank;
    int local_size = options_.ranks;
    if (!options_.machines.empty()) {
      std::size_t machine = 0;
      while (local_rank >= options_.machines[machine]) local_rank -= options_.machines[machine++];
      local_size = options_.machines[machine];
      for (const char* name : {"PEERHEAP_HOST_ID", "NCCL_HOSTID"}) settings.push_back(text(name, "=machine-", machine));
    }
    // Those that torch.distributed reads.
    settings.insert(settings.end(),
                    {text("RANK=", rank), text("WORLD_SIZE=", options_.ranks), text("LOCAL_RANK=", local_rank),
                     text("LOCAL_WORLD_SIZE=", local_size), "MASTER_ADDR=127.0.0.1", "MASTER_PORT=" + port_});
    return settings;
  }

  void start(int rank) {
    std::vector<std::string> settings = variables_of(rank);
    const std::vector<std::string> ours = settings;
    for (char** entry = environ; *entry != nullptr; ++entry) {
      const auto same_name = [&](const std::string& our) {
        return std::strncmp(*entry, our.c_str(), our.find('=') + 1) == 0;
      };
      if (std::ranges::none_of(ours, same_name)) settings.emplace_back(*entry);
    }
    const std::vector<char*> environment = null_terminated(settings);
    const std::vector<char*> arguments = null_terminated(options_.command);

    const pid_t launcher = ::getpid();
    const pid_t pid = ::fork();
    if (pid < 0) os::throw_system_error("cannot start a rank");
    if (pid == 0) {
      ::prctl(PR_SET_PDEATHSIG, SIGKILL);
      if (::getppid() != launcher) ::_exit(1);
      pthread_sigmask(SIG_SETMASK, &original_, nullptr);
      ::execvpe(arguments[0], arguments.data(), environment.data());
      const int code = errno;
      if (rank == 0) say(text("cannot run ", arguments[0], ": ", std::generic_category().message(code)));
      ::_exit(code == ENOENT ? 127 : 126);
    }
    ranks_[pid] = rank;
  }

  void take_signal() {
    siginfo_t info{};
    const timespec tick{0, 20'000'000};
    const int number = sigtimedwait(&handled_, &info, &tick);
    if (number < 0 || number == SIGCHLD) return;
    // What is typed at the terminal reaches the ranks without us.
    if (info.si_code != SI_KERNEL || number == SIGHUP) tell_ranks(number);
    if (number == SIGUSR1 || number == SIGUSR2) return;
    // Ranks may take their time over one signal, to save their state. A second one, or a hang-up, starts the clock.
    if (std::exchange(signalled_, true) || number == SIGHUP) deadline_ = std::min(deadline_, after_grace());
  }

  void reap() {
    int status = 0;
    for (pid_t pid = 0; (pid = ::waitpid(-1, &status, WNOHANG)) > 0;) {
      const auto ended = ranks_.extract(pid);
      if (ended) announce_end(ended.mapped());
      if (!ended || status == 0) continue;
      const bool killed = WIFSIGNALED(status);
      say(killed ? text("rank ", ended.mapped(), " was killed by signal ", WTERMSIG(status))
                 : text("rank ", ended.mapped(), " exited with status ", WEXITSTATUS(status)));
      if (status_ == 0) status_ = killed ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
      // The others see the loss by themselves. The grace lets them drain their kernels, report, and exit.
      if (!options_.keep_going) deadline_ = std::min(deadline_, after_grace());
    }
  }

  /// For ranks that are waiting for it to join.
  void announce_end(int rank) {
    try {
      notices_.push_back(os::Socket::listen(bootstrap::address_of_end(job_, rank)));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): then they cannot use the directory either, and say so
    }
  }

  void end_orphans() {
    const auto deadline = after_grace();
    std::vector<pid_t> asked;
    for (auto left = children(); !left.empty(); left = children()) {
      for (const pid_t pid : left) {
        if (Clock::now() >= deadline) {
          ::kill(pid, SIGKILL);
        } else if (std::ranges::count(asked, pid) == 0) {
          ::kill(asked.emplace_back(pid), SIGTERM);
        }
      }
      take_signal();
      reap();
      if (Clock::now() > deadline + std::chrono::seconds(10))
        return say("some of the ranks' children cannot be killed");
    }
  }

  void tell_ranks(int number) const {
    for (const auto& [pid, rank] : ranks_) ::kill(pid, number);
  }

  [[nodiscard]] Clock::time_point after_grace() const {
    return Clock::now() + std::chrono::round<os::Duration>(std::chrono::duration<double>(options_.grace_seconds));
  }

  const LaunchOptions& options_;
  std::string job_ = os::random_token();
  ReservedPort reserved_;
  std::string port_ = os::env("MASTER_PORT").value_or(std::to_string(reserved_.number()));
  std::vector<std::optional<os::Socket>> notices_;
  sigset_t handled_{};
  sigset_t original_{};
  std::map<pid_t, int> ranks_;
  Clock::time_point deadline_ = Clock::time_point::max();
  int next_signal_ = SIGTERM;
  bool signalled_ = false;
  int status_ = 0;
};

}  // namespace

int launch(const LaunchOptions& options) { return Launcher(options).run(); }

}  // namespace peerheap::tool
