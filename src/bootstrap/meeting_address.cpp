#include "bootstrap/meeting_address.hpp"

#include <condition_variable>
#include <cstdlib>
#include <mutex>

#include "base/os/process.hpp"

namespace peerheap::bootstrap {
namespace {

constexpr const char* variable = "NCCL_COMM_ID";

// With NCCL_COMM_BLOCKING=1 a thread may stay in NCCL for good, long after that has read the variable.
constexpr std::chrono::seconds longest_hiding{2};

struct Holders {
  std::mutex mutex;
  std::condition_variable left;
  int hiding = 0;
  int meeting = 0;
  std::optional<std::string> saved;

  [[nodiscard]] std::optional<std::string> users_value() const {
    return hiding + meeting == 0 ? os::env(variable) : saved;
  }
};

void set(const std::string& address) {
  if (address == os::env(variable).value_or("")) return;
  address.empty() ? unsetenv(variable) : setenv(variable, address.c_str(), 1);  // NOLINT(concurrency-mt-unsafe)
}

}  // namespace

MeetingAddress::MeetingAddress(const std::string& address) : hides_(address.empty()) {
  auto& holders = os::per_process<Holders>();
  std::unique_lock lock(holders.mutex);
  if (hides_) {
    holders.left.wait(lock, [&] { return holders.meeting == 0; });  // a meeting has a deadline
  } else {
    holders.left.wait_for(lock, longest_hiding, [&] { return holders.hiding == 0; });
  }
  holders.saved = holders.users_value();
  set(address);
  ++(hides_ ? holders.hiding : holders.meeting);
}

MeetingAddress::~MeetingAddress() {
  auto& holders = os::per_process<Holders>();
  const std::scoped_lock lock(holders.mutex);
  --(hides_ ? holders.hiding : holders.meeting);
  if (holders.meeting == 0) set(holders.hiding == 0 ? holders.saved.value_or("") : "");
  holders.left.notify_all();
}

std::optional<std::string> MeetingAddress::of_user() {
  auto& holders = os::per_process<Holders>();
  const std::scoped_lock lock(holders.mutex);
  return holders.users_value();
}

}  // namespace peerheap::bootstrap
