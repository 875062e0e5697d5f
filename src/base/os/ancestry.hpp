#pragma once

#include <map>
#include <string>
#include <vector>

namespace peerheap::os {

struct Ancestor {
  int pid;
  std::map<std::string, std::string> environment;  // as the process started; empty if it is another user's
};

/// This process, its parent, and so on, as far as its PID namespace shows them.
std::vector<Ancestor> ancestry();

/// 0 if there is no such process, or if its parent is in another PID namespace.
int parent_of(int pid);

}  // namespace peerheap::os
