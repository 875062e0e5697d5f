#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "base/os/fd.hpp"
#include "bootstrap/bytes.hpp"

namespace peerheap::bootstrap {

/// The host group that holds all ranks of a job.
inline constexpr std::uint64_t world_group = 0;

struct Message {
  enum class Kind : std::uint8_t {
    data,      ///< a rank's part of one round of an exchange
    request,   ///< asks for one rank's part alone, which comes back as the data of the same round
    failure,   ///< the host group has failed; the body is a Failure
    goodbye,   ///< the sender has left the host group in good order
    question,  ///< asks any rank of the job what it is waiting for
    answer,    ///< to the question of that round; the body is a RankWaits
  };

  Kind kind = Kind::data;
  std::uint64_t host_group = world_group;
  std::uint64_t round = 0;
  std::string body{};
  std::shared_ptr<const os::Fd> fd{};  // travels beside the bytes

  [[nodiscard]] std::string encode() const { return pack(kind, host_group, round, body); }

  static Message decode(std::string_view bytes) {
    Reader in(bytes);
    return {in.get<Kind>(), in.get<std::uint64_t>(), in.get<std::uint64_t>(), in.get<std::string>()};
  }
};

}  // namespace peerheap::bootstrap
