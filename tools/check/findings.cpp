#include "check/findings.hpp"

#include <algorithm>
#include <array>
#include <iomanip>

#include "base/text.hpp"
#include "bench/json.hpp"
#include "peerheap/version.hpp"

namespace peerheap::tool {
namespace {

constexpr int check_json_version = 1;

std::string gain_over_nccl(const Findings& findings) {
  std::vector<double> gains;
  std::vector<std::string> slower;
  for (const Row& row : findings.race) {
    if (!row.nccl_ordinary_microseconds) continue;
    gains.push_back(*row.nccl_ordinary_microseconds / row.microseconds);
    if (gains.back() < 1) slower.push_back(readable(row.bytes));
  }
  if (gains.empty()) return findings.on_gpu ? " NCCL was not raced, so the gain is not known." : "";
  const auto [least, most] = std::ranges::minmax(gains);
  std::string sentence =
      text(" Its all-reduce was ", rounded(least), " to ", rounded(most), " times as fast as NCCL's");
  for (std::size_t index = 0; index < slower.size(); ++index)
    sentence += (index == 0 ? ", and so slower at " : " and ") + slower[index];
  return sentence + '.';
}

}  // namespace

const char* to_string(Outcome outcome) {
  return std::array{"passed", "skipped", "warning", "failed"}.at(static_cast<std::size_t>(outcome));
}

std::string rounded(double value) {
  return text(std::setiosflags(std::ios::fixed), std::setprecision((value < 10 ? 1 : 0) + (value < 100 ? 1 : 0)),
              value);
}

std::size_t Findings::failures() const {
  return static_cast<std::size_t>(std::ranges::count(checks, Outcome::failed, &Finding::outcome));
}

std::string Findings::verdict() const {
  if (const std::size_t count = failures(); count != 0) {
    const Finding& first = *std::ranges::find(checks, Outcome::failed, &Finding::outcome);
    return text("Do not trust peerheap here: ", count,
                count == 1 ? " check failed (" : " checks failed (first: ", first.check,
                "). Please attach the report to an issue.");
  }
  std::string words = text("peerheap works here: every check that ran gave right results, on ", ranks, " ranks.");
  if (!on_gpu) words += " They ran on the CPU, so this says nothing about GPUs.";
  if (shared_gpu) words += " Ranks shared a GPU, so this is no full test of the links between GPUs.";
  if (std::ranges::count(checks, Outcome::warning, &Finding::outcome) != 0) words += " Read the warnings.";
  return words + gain_over_nccl(*this);
}

std::string to_text(const Findings& findings) {
  std::string out;
  const auto line = [&](const auto&... cells) { out += text(text(std::setw(14), cells)..., '\n'); };
  if (!findings.links.empty()) {
    out += '\n';
    line("ranks", "latency us", "GB/s each way", "link");
  }
  for (const LinkFigures& link : findings.links) {
    line(text(link.first, " and ", link.second), rounded(link.latency_microseconds), rounded(link.gigabytes_per_second),
         text(' ', link.kind));
  }
  if (!findings.race.empty()) {
    out += '\n';
    line("all-reduce of", "peerheap us", "NCCL us");
  }
  for (const Row& row : findings.race) {
    line(readable(row.bytes), rounded(row.microseconds),
         row.nccl_ordinary_microseconds ? rounded(*row.nccl_ordinary_microseconds) : "-");
  }
  return text(out, '\n', findings.verdict(), '\n');
}

std::string to_json(const Findings& findings) {
  const auto each = [](const auto& items, auto to_object) {
    std::vector<Json> objects;
    objects.reserve(items.size());
    for (const auto& item : items) objects.push_back(to_object(item));
    return Json::array(objects);
  };
  const Json checks = each(findings.checks, [](const Finding& it) {
    return Json::object({{"check", it.check}, {"outcome", to_string(it.outcome)}, {"detail", it.detail}});
  });
  const Json links = each(findings.links, [](const LinkFigures& it) {
    return Json::object({{"ranks", Json::array({it.first, it.second})},
                         {"kind", it.kind},
                         {"latency_microseconds", it.latency_microseconds},
                         {"gigabytes_per_second", it.gigabytes_per_second}});
  });
  const Json race = each(findings.race, [](const Row& it) {
    return Json::object({{"bytes", it.bytes},
                         {"algorithm", it.algorithm},
                         {"microseconds", it.microseconds},
                         {"nccl_microseconds", it.nccl_ordinary_microseconds}});
  });
  const Json whole = Json::object({{"version", check_json_version},
                                   {"peerheap", version()},
                                   {"passed", findings.failures() == 0},
                                   {"verdict", findings.verdict()},
                                   {"hardware", findings.hardware},
                                   {"ranks", findings.ranks},
                                   {"machines", findings.machines},
                                   {"gpu", findings.on_gpu},
                                   {"shared_gpu", findings.shared_gpu},
                                   {"nccl", findings.nccl},
                                   {"checks", checks},
                                   {"links", links},
                                   {"all_reduce_setting", findings.race_setting},
                                   {"all_reduce", race}});
  return whole.str() + '\n';
}

}  // namespace peerheap::tool
