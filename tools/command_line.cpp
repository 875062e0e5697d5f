#include "command_line.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <iostream>

#include "base/sizes.hpp"

namespace peerheap::tool {
namespace {

void print_help(const Command& command) {
  std::cout << "usage: " << command.usage << "\n\n" << command.summary << '\n';
  if (!command.options.empty()) std::cout << '\n';
  for (const Option& option : command.options) {
    std::cout << "  " << option.short_name << (option.short_name.empty() ? "" : ", ") << option.name
              << (option.value.empty() ? "" : " ") << option.value << "\n      " << option.help << '\n';
  }
}

/// An option's name, and the value that is in the same word, as in --ranks=4 and -n4.
std::pair<std::string, std::optional<std::string>> split(const std::string& word) {
  const bool is_long = word.starts_with("--");
  const std::size_t end = is_long ? word.find('=') : 2;
  if (end >= word.size()) return {word, std::nullopt};
  return {word.substr(0, end), word.substr(is_long ? end + 1 : end)};
}

}  // namespace

std::optional<std::vector<std::string>> Command::parse(std::span<const std::string> words) const {
  std::vector<std::string> operands;
  auto next = words.begin();
  while (next != words.end() && (!runs_a_program || operands.empty())) {
    const std::string& word = *next++;
    if (word == "--") break;
    if (word == "--help" || word == "-h") {
      print_help(*this);
      return std::nullopt;
    }
    if (word.size() < 2 || word.front() != '-') {
      operands.push_back(word);
      continue;
    }

    auto [name, value] = split(word);
    const auto option = std::ranges::find_if(
        options, [&wanted = name](const Option& known) { return wanted == known.name || wanted == known.short_name; });
    if (option == options.end()) throw UsageError(text("there is no option ", name));
    if (option->value.empty() && value) throw UsageError(text(name, " takes no value"));
    if (!option->value.empty() && !value) {
      if (next == words.end()) throw UsageError(text(name, " needs a value"));
      value = *next++;
    }
    try {
      option->take(value.value_or(""));
    } catch (const UsageError& error) {
      throw UsageError(text(name, ": ", error.what()));
    }
  }
  operands.insert(operands.end(), next, words.end());
  return operands;
}

Option flag(std::string name, std::string help, bool& given) {
  return {std::move(name), "", std::move(help), [&given](std::string_view /*value*/) { given = true; }};
}

std::size_t parse_size(std::string_view word) {
  const std::size_t digits = std::min(word.find_first_not_of("0123456789"), word.size());
  std::string unit(word.substr(digits));
  for (char& letter : unit) letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
  std::size_t factor = 1;
  for (const std::string prefix : {"", "K", "M", "G"}) {
    if (digits != 0 && (unit == prefix || unit == prefix + "B" || (factor > 1 && unit == prefix + "IB"))) {
      return parse_number<std::size_t>(word.substr(0, digits), 0, byte_limit / factor) * factor;
    }
    factor *= kib;
  }
  throw UsageError(text('"', word, "\" is not a size such as 8, 1K or 32M"));
}

}  // namespace peerheap::tool
