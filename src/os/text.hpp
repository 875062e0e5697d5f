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

/// Numbers as Python prints a tuple of them.
template <class Range>
std::string tuple_text(const Range& values) {
  std::string inner;
  for (const auto value : values) inner += text(inner.empty() ? "" : ", ", value);
  return text('(', inner, values.size() == 1 ? ",)" : ")");
}

inline std::string seconds(std::chrono::duration<double> duration) { return text(duration.count(), " s"); }

}  // namespace peerheap
