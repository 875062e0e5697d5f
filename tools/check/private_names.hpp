// Keeps the names of hosts and users out of a report that is meant to be shared. Errors may quote them.
#pragma once

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <string>
#include <utility>
#include <vector>

#include "base/os/process.hpp"
#include "bootstrap/bytes.hpp"

namespace peerheap::tool {

class PrivateNames {
 public:
  /// This process's, for `add`.
  static std::string own() {
    std::array<char, 256> host{};
    ::gethostname(host.data(), host.size() - 1);
    const std::string full(host.data());
    passwd entry{};
    passwd* user = nullptr;
    std::array<char, 4096> room{};
    ::getpwuid_r(::getuid(), &entry, room.data(), room.size(), &user);
    const auto variable = [](const char* name) { return os::env(name).value_or(""); };
    const auto host_in = [&](const char* name) { return variable(name).substr(0, variable(name).rfind(':')); };
    return bootstrap::pack(variable("HOME"), "<home>", full, "<host>", full.substr(0, full.find('.')), "<host>",
                           variable("MASTER_ADDR"), "<host>", host_in("PEERHEAP_ROOT"), "<host>",
                           host_in("NCCL_COMM_ID"), "<host>", variable("USER"), "<user>",
                           user != nullptr ? user->pw_name : "", "<user>");
  }

  void add(const std::string& packed) {
    for (bootstrap::Reader in(packed); !in.at_end();) {
      std::pair name{in.get<std::string>(), in.get<std::string>()};
      // "root" names nobody, and is a word of the library's own.
      if (name.first.size() > 1 && name.first != "root") names_.push_back(std::move(name));
    }
    std::ranges::sort(names_, std::greater(), [](const auto& name) { return name.first.size(); });
  }

  /// Each name that stands as a whole word is replaced.
  [[nodiscard]] std::string hidden(std::string words) const {
    const auto is_in_word = [&](std::size_t at) {
      return at < words.size() && std::isalnum(static_cast<unsigned char>(words[at])) != 0;
    };
    for (const auto& [name, stand_in] : names_) {
      for (auto at = words.find(name); at != std::string::npos; at = words.find(name, at + 1)) {
        if (is_in_word(at - 1) || is_in_word(at + name.size())) continue;
        words.replace(at, name.size(), stand_in);
        at += stand_in.size() - 1;
      }
    }
    return words;
  }

 private:
  std::vector<std::pair<std::string, std::string>> names_;
};

}  // namespace peerheap::tool
