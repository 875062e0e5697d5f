// What comes from outside: connections, messages and the tuning file. PEERHEAP_FUZZ sets the number of inputs.
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

#include <climits>
#include <future>
#include <random>

#include "base/text.hpp"
#include "bootstrap/host_group.hpp"
#include "bootstrap/join.hpp"
#include "expect.hpp"
#include "tuning/tuning_file.hpp"

namespace peerheap::test {
namespace {

using namespace std::chrono_literals;
using bootstrap::Job;
using bootstrap::Message;

/// Calls `feed` with damaged copies of good inputs. It returns whether it accepted one, and this how many it did.
int fuzz(const std::vector<std::string>& good, int share, const std::function<bool(const std::string&)>& feed) {
  const std::array<std::string, 9> tokens{
      "\xFF\xFF\xFF\xFF", "\xFF\xFF\xFF\x7F", std::string(4, '\0'), "\n", " ", "#", "\r", "-1", "18446744073709551616"};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must come again
  const int inputs = std::max(os::env_integer("PEERHEAP_FUZZ", 1, INT_MAX).value_or(20'000) / share, 20);
  int accepted = 0;
  for (int number = 0; number < inputs; ++number) {
    std::string input = good[random() % good.size()];
    for (auto changes = 1 + (random() % 4); changes > 0 && !input.empty(); --changes) {
      const std::size_t at = random() % input.size();
      const std::string& token = tokens.at(random() % tokens.size());
      const std::string& other = good[random() % good.size()];
      switch (random() % 6) {
        case 0: input[at] = static_cast<char>(input[at] ^ (1 << (random() % 8))); break;
        case 1: input.replace(at, token.size(), token); break;
        case 2: input.insert(at, token); break;
        case 3: input.erase(at, 1 + (random() % 8)); break;
        case 4: input.insert(at, other.substr(random() % other.size(), random() % 64)); break;
        default: input.resize(at);
      }
    }
    accepted += feed(input) ? 1 : 0;
    if (!testing::Test::HasFailure()) continue;
    ADD_FAILURE() << "the input was " << testing::PrintToString(input);
    break;
  }
  EXPECT_LT(accepted, inputs);
  return accepted;
}

TEST(InputFuzz, ATuningFileIsRefusedOrSurvivesBeingWrittenBack) {
  const std::string file =
      "peerheap tuning 1\ngpu Some GPU\ncpu Some CPU\n# a note\nnvlink 8 all_reduce symmetric 4096 65536\n"
      "host 2 all_gather ordinary 0 1024\npinned 64 all_to_all ordinary 512 512\nend\n";
  const std::string named =
      "peerheap tuning 2\ngpu Some GPU\npcie 4 all_reduce ordinary push=512 two_shot=4096 one_shot=max\nend\n";
  const int accepted = fuzz({file, named}, 1, [](const std::string& input) {
    std::optional<tuning::Tuning> read;
    try {
      read = tuning::Tuning::parse(input);
    } catch (const InvalidArgument&) {
      return false;
    }
    const auto again = tuning::Tuning::parse(read->format());
    EXPECT_TRUE(again.entries == read->entries && again.gpu == read->gpu && again.cpu == read->cpu);
    return true;
  });
  EXPECT_GT(accepted, 0);
}

TEST(InputFuzz, APeersDamagedMessageGivesAResultOrAnError) {
  const std::string failure = bootstrap::Failure{bootstrap::Failure::Kind::timeout, "late", 1, "split", 3}.encode();
  const auto part = [](bool succeeded, const std::string& bytes) {
    return Message{.round = 1, .body = bootstrap::pack(std::string_view("split"), succeeded, bytes)}.encode();
  };
  const std::string goodbye = Message{.kind = Message::Kind::goodbye}.encode();
  const std::string told = Message{.kind = Message::Kind::failure, .body = failure}.encode();
  // It keeps the listener for `peerheap status`, which each host group would otherwise start.
  const bootstrap::HostGroup bystander(std::make_shared<detail::ThreadHub>(1)->join(0), 0, 1, 10s);
  const int accepted = fuzz({part(true, bootstrap::HostGroup::ballot(0, 5)), part(false, failure), told, goodbye}, 1,
                            [](const std::string& input) {
                              const auto hub = std::make_shared<detail::ThreadHub>(2);
                              bootstrap::HostGroup host_group(hub->join(0), 0, 2, 10s);
                              try {
                                hub->mailbox(0).deliver(1, Message::decode(input));
                                hub->mailbox(0).disconnect(1);
                                EXPECT_TRUE(host_group.split(0, 0));
                                return true;
                              } catch (const Error&) {
                                return false;
                              }
                            });
  EXPECT_GT(accepted, 0);
}

bool is_answered(const os::Socket& socket) {
  std::string answer;
  os::Fd fd;
  EXPECT_TRUE(os::poll_for(10s, [&] { return socket.receive(answer, fd) != os::Io::again; }));
  return !answer.empty();
}

/// Rank 0 of two, while it waits for the other.
class WaitingJob {
 public:
  [[nodiscard]] std::string hello(const std::string& job) const {
    return bootstrap::pack(std::string_view("peerheap hello"), job, std::string_view("1"), 1, job_.size);
  }
  [[nodiscard]] const Job& job() const { return job_; }
  [[nodiscard]] std::string hello() const { return hello(job_.id); }
  [[nodiscard]] os::SocketAddress address() const { return bootstrap::address_of(job_, 0); }

  [[nodiscard]] os::Socket call() const {
    std::optional<os::Socket> socket;
    os::poll_for(10s, [&] { return (socket = os::Socket::connect(address())).has_value(); });
    return socket ? std::move(*socket) : os::Socket();
  }

  [[nodiscard]] os::Socket call_if_running() const { return os::Socket::connect(address()).value_or(os::Socket()); }

  void expect_an_end() {
    try {
      EXPECT_TRUE(first_.get().at(1));
    } catch (const Mismatch& error) {
      EXPECT_EQ(error.operation(), "init");
    }
  }

  [[nodiscard]] bool is_running() const { return first_.wait_for(0s) != std::future_status::ready; }

  void expect_to_be_joined() {
    EXPECT_TRUE(bootstrap::join({job_.id, 1, 2}, "1", 10s).at(0));
    EXPECT_TRUE(first_.get().at(1));
  }

 private:
  Job job_{os::random_token(), 0, 2};
  std::future<std::vector<os::Socket>> first_ =
      std::async(std::launch::async, [this] { return bootstrap::join(job_, "1", 10min); });
};

TEST(InputFuzz, GarbageAndOtherJobsGetNoAnswer) {
  WaitingJob job;
  const std::string foreign = job.hello(os::random_token());
  fuzz({foreign, "GET / HTTP/1.1\r\n\r\n", std::string(60'000, '\xFF')}, 20, [&](const std::string& input) {
    const os::Socket stranger = job.call();
    EXPECT_EQ(stranger.send(input, input.size() % 2 == 0 ? STDIN_FILENO : -1), os::Io::done);
    EXPECT_FALSE(is_answered(stranger));
    return false;
  });
  job.expect_to_be_joined();
}

TEST(InputFuzz, ADamagedHelloOfTheRightJobIsIgnoredOrReported) {
  // Whatever follows the job's name.
  const int accepted = fuzz({bootstrap::pack(std::string_view("1"), 1, 2)}, 1000, [](const std::string& input) {
    WaitingJob job;
    const os::Socket caller = job.call();
    EXPECT_EQ(caller.send(bootstrap::pack(std::string_view("peerheap hello"), job.job().id) + input), os::Io::done);
    const bool answered = is_answered(caller);
    const os::Socket second = job.call_if_running();
    if (second) (void)second.send(job.hello());
    job.expect_an_end();
    return answered;
  });
  EXPECT_GT(accepted, 0);
}

TEST(InputFuzz, ASecondClaimToARankIsRefused) {
  WaitingJob job;
  ASSERT_TRUE(job.call());
  expect_error<InvalidArgument>([&] { bootstrap::join(job.job(), "1", 10s); }, {"is rank 0 of this job already"});
  job.expect_to_be_joined();
}

TEST(InputFuzz, SilentConnectionsKeepNobodyOut) {
  WaitingJob job;
  std::vector<os::Socket> silent(300);
  for (os::Socket& socket : silent) socket = job.call();
  EXPECT_TRUE(silent.back());
  job.expect_to_be_joined();
}

/// In a child that has become another user: whether the socket says anything before it hangs up.
bool answers_another_user(const std::string& name, const std::string& greeting) {
  sockaddr_un address{AF_UNIX, {}};
  const auto length =
      offsetof(sockaddr_un, sun_path) + 1 + name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  const pid_t child = ::fork();
  if (child == 0) {
    ::alarm(10);
    const int socket = ::socket(AF_UNIX, SOCK_SEQPACKET, 0);
    if (::setuid(65534) != 0 ||
        ::connect(socket, reinterpret_cast<sockaddr*>(&address), static_cast<socklen_t>(length)) != 0)
      ::_exit(2);
    ::send(socket, greeting.data(), greeting.size(), MSG_NOSIGNAL);
    char first = 0;
    ssize_t got = ::recv(socket, &first, 1, 0);
    if (got < 0) got = ::recv(socket, &first, 1, 0);  // a reset comes ahead of what was sent
    ::_exit(got > 0 ? 1 : 0);
  }
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT_TRUE(WIFEXITED(status) && WEXITSTATUS(status) < 2) << status;
  return status != 0;
}

TEST(InputFuzz, AnotherUserIsTurnedAwayEvenWithTheRightHello) {
  if (::geteuid() != 0) GTEST_SKIP() << "only root can become another user";
  WaitingJob job;
  ASSERT_TRUE(job.call());
  EXPECT_FALSE(answers_another_user(job.address().name, job.hello()));
  const auto own = os::Socket::abstract_names(text("peerheap-0-status-", os::process_token()));
  EXPECT_EQ(own.size(), 1);
  for (const std::string& name : own) EXPECT_FALSE(answers_another_user(name, "?"));
  EXPECT_TRUE(job.is_running());
  const os::Socket same_user = job.call();
  EXPECT_EQ(same_user.send(job.hello()), os::Io::done);
  EXPECT_TRUE(is_answered(same_user));
}

}  // namespace
}  // namespace peerheap::test
