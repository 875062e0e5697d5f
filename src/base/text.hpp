#pragma once

#include <chrono>
#include <locale>
#include <sstream>
#include <string>

namespace peerheap {

/// A reference to anything that can be printed. With it, a call of `text` compiles to almost nothing.
class Printable {
 public:
  template <class T>
  explicit Printable(const T& value)
      : value_(&value), print_([](std::ostream& out, const void* it) { out << *static_cast<const T*>(it); }) {}

  template <std::size_t size>
  explicit Printable(const char (&literal)[size]) : value_(literal), print_(&print_letters) {}

  [[gnu::noinline]] static std::string join(std::initializer_list<Printable> parts) {
    std::ostringstream out;
    out.imbue(std::locale::classic());
    for (const Printable& part : parts) part.print_(out, part.value_);
    return out.str();
  }

 private:
  static void print_letters(std::ostream& out, const void* letters) { out << static_cast<const char*>(letters); }

  const void* value_;
  void (*print_)(std::ostream&, const void*);
};

/// Its arguments, printed one after another.
template <class... Parts>
[[gnu::cold]] [[gnu::noinline]] std::string text(const Parts&... parts) {
  return Printable::join({Printable(parts)...});
}

/// Such as "a, b or c".
template <class Range>
std::string alternatives(const Range& words) {
  std::string all;
  for (std::size_t index = 0; const auto& word : words) {
    if (index != 0) all += index + 1 == words.size() ? " or " : ", ";
    all += word;
    ++index;
  }
  return all;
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
