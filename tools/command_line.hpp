// Options for the command. It takes no library for this, so that `pip install` needs nothing but a compiler.
#pragma once

#include <charconv>
#include <functional>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "base/text.hpp"

namespace peerheap::tool {

struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Option {
  std::string name;   // such as "--ranks"
  std::string value;  // how the help shows its value; empty for a flag
  std::string help;
  std::function<void(std::string_view)> take;
  std::string short_name{};
};

struct Command {
  std::string usage;
  std::string summary;
  std::vector<Option> options{};
  bool runs_a_program = false;  // its first operand ends the options

  /// Hands each option its value and returns the operands. For --help it prints the help and returns nothing.
  [[nodiscard]] std::optional<std::vector<std::string>> parse(std::span<const std::string> words) const;
};

Option flag(std::string name, std::string help, bool& given);

template <class Number>
Number parse_number(std::string_view word, Number least, Number most) {
  Number number{};
  const auto [stop, error] = std::from_chars(word.begin(), word.end(), number);
  if (error != std::errc() || stop != word.end() || !(number >= least && number <= most)) {
    throw UsageError(text('"', word, "\" is not a number from ", least, " to ", most));
  }
  return number;
}

/// Bytes, with K, M or G for powers of 1024, which B or iB may follow.
std::size_t parse_size(std::string_view word);

/// The values of an enum that an option takes, by the names that `to_string` gives.
template <class Enum>
struct Choices {
  std::vector<Enum> values;

  [[nodiscard]] std::string names() const {
    std::string all;
    for (const Enum value : values) all += text(all.empty() ? "" : "|", to_string(value));
    return all;
  }

  Enum operator()(std::string_view word) const {
    for (const Enum value : values) {
      if (word == to_string(value)) return value;
    }
    throw UsageError(text('"', word, "\" is not one of ", names()));
  }
};

/// Takes values that are separated by commas, in place of the default.
template <class T, class Parse>
std::function<void(std::string_view)> list_into(std::vector<T>& values, Parse parse) {
  return [&values, parse = std::move(parse), first = true](std::string_view words) mutable {
    if (first) values.clear();
    first = false;
    for (std::size_t start = 0, end = 0; end != std::string_view::npos; start = end + 1) {
      end = words.find(',', start);
      values.push_back(parse(words.substr(start, end - start)));
    }
  };
}

}  // namespace peerheap::tool
