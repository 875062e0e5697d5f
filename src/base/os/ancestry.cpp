#include "base/os/ancestry.hpp"

#include <unistd.h>

#include <fstream>

#include "base/text.hpp"

namespace peerheap::os {
namespace {

std::map<std::string, std::string> first_environment(const std::string& process) {
  std::map<std::string, std::string> variables;
  std::ifstream file("/proc/" + process + "/environ");
  for (std::string entry; std::getline(file, entry, '\0');) {
    if (const std::size_t equals = entry.find('='); equals != std::string::npos)
      variables.emplace(entry.substr(0, equals), entry.substr(equals + 1));
  }
  return variables;
}

}  // namespace

int parent_of(int pid) {
  std::string line;
  std::getline(std::ifstream(text("/proc/", pid, "/stat")), line, '\0');
  char state = 0;
  int parent = 0;
  std::istringstream(line.substr(line.rfind(')') + 1)) >> state >> parent;  // the name before it may hold anything
  return parent;
}

std::vector<Ancestor> ancestry() {
  std::vector<Ancestor> all{{::getpid(), first_environment("self")}};
  for (int pid = ::getppid(); pid != 0; pid = parent_of(pid)) all.push_back({pid, first_environment(text(pid))});
  return all;
}

}  // namespace peerheap::os
