// What the ranks' hosts tell each other around a measurement. The communicator may have any memory, and span machines.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "bootstrap/bytes.hpp"
#include "runtime/context.hpp"

namespace peerheap::support {

inline constexpr const char* meeting_of_hosts = "a meeting of the hosts";

/// Every rank's bytes, in rank order. Collective, and so a barrier. Ranks that name different meetings get a Mismatch.
inline std::vector<std::string> gather_from_hosts(Communicator& hosts, const std::string& mine = {},
                                                  const char* meeting = meeting_of_hosts) {
  detail::Context& context = detail::context_of(hosts);
  std::vector<std::string> all;
  for (bootstrap::Part& part : context.with_host_group(
           [&](bootstrap::HostGroup& /*host_group*/) { return context.agree(meeting, [&] { return mine; }); }))
    all.push_back(std::move(part.bytes));
  return all;
}

inline void meet(Communicator& hosts) { gather_from_hosts(hosts); }

inline double most_of_hosts(Communicator& hosts, double value) {
  for (const std::string& theirs : gather_from_hosts(hosts, bootstrap::pack(value)))
    value = std::max(value, bootstrap::Reader(theirs).get<double>());
  return value;
}

}  // namespace peerheap::support
