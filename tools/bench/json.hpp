// Writes JSON, for the report. It takes no library for this, so that `pip install` needs nothing but a compiler.
#pragma once

#include <cmath>
#include <iomanip>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "base/text.hpp"

namespace peerheap::tool {

/// One value, as text.
class Json {
 public:
  Json(bool value) : text_(value ? "true" : "false") {}
  Json(const char* value) : Json(std::string(value)) {}

  Json(const std::string& value) : text_("\"") {
    for (const char letter : value) {
      const bool plain = static_cast<unsigned char>(letter) >= ' ' && letter != '"' && letter != '\\';
      text_ +=
          plain ? std::string(1, letter) : text("\\u", std::setbase(16), std::setfill('0'), std::setw(4), int{letter});
    }
    text_ += '"';
  }

  template <class Number>
    requires std::is_arithmetic_v<Number>
  Json(Number value) : text_(std::isfinite(value) ? text(std::setprecision(10), value) : "null") {}

  Json(const std::optional<double>& value) : Json(value.value_or(NAN)) {}

  static Json null() { return std::optional<double>(); }

  static Json object(std::initializer_list<std::pair<const char*, Json>> fields) {
    std::vector<std::string> lines;
    for (const auto& [name, value] : fields) lines.push_back(Json(name).text_ + ": " + value.text_);
    return {'{', lines, '}'};
  }

  static Json array(const std::vector<Json>& values) {
    std::vector<std::string> lines(values.size());
    for (std::size_t i = 0; i < values.size(); ++i) lines[i] = values[i].text_;
    return {'[', lines, ']'};
  }

  [[nodiscard]] const std::string& str() const { return text_; }

 private:
  Json(char open, const std::vector<std::string>& lines, char close) : text_(1, open) {
    for (const std::string& line : lines) {
      text_ += text_.size() == 1 ? "\n  " : ",\n  ";
      for (const char letter : line) text_ += letter == '\n' ? "\n  " : std::string(1, letter);
    }
    text_ += {'\n', close};
  }

  std::string text_;
};

}  // namespace peerheap::tool
