#pragma once

#include <chrono>
#include <locale>
#include <sstream>
#include <string>

namespace peerheap {

/// Its arguments, printed one after another.
template <class... Parts>
[[gnu::cold]] [[gnu::noinline]] std::string text(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return out.str();
}

inline std::string seconds(std::chrono::duration<double> duration) { return text(duration.count(), " s"); }

}  // namespace peerheap
