#pragma once

#include <optional>
#include <string>

namespace peerheap::bootstrap {

/// Sets NCCL_COMM_ID for its lifetime, since NCCL has no other way to be told where to listen. While that variable is
/// set, it takes the place of every id. So an empty address hides the user's.
///
/// Threads that hide it and threads that set it take turns. The last of them brings back the user's value.
class MeetingAddress {
 public:
  explicit MeetingAddress(const std::string& address);
  MeetingAddress(const MeetingAddress&) = delete;
  MeetingAddress& operator=(const MeetingAddress&) = delete;
  ~MeetingAddress();

  /// What the user has put in the variable, even while another thread hides that.
  static std::optional<std::string> of_user();

 private:
  bool hides_;
};

}  // namespace peerheap::bootstrap
