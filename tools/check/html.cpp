// The report as one page that needs no other file and runs no script.
#include <algorithm>
#include <cmath>

#include "base/text.hpp"
#include "check/findings.hpp"
#include "peerheap/version.hpp"

namespace peerheap::tool {
namespace {

constexpr const char* page_style = R"(
body { font: 15px/1.5 system-ui, sans-serif; max-width: 58em; margin: 2em auto; padding: 0 1em; color: #1c1c1c }
table { border-collapse: collapse; margin: 1em 0 }
th, td { text-align: left; vertical-align: top; padding: .25em .9em .25em 0; border-bottom: 1px solid #ddd }
svg { max-width: 100%; font-size: 12px }
.verdict { padding: .8em 1em; border-left: 5px solid; font-size: 1.1em; background: #f6f6f6 }
.passed { color: #17692f } .failed { color: #b3261e } .warning { color: #8a5a00 } .skipped { color: #666 }
)";

constexpr const char* our_colour = "#1a5fb4";
constexpr const char* nccl_colour = "#c64600";

std::string escaped(std::string_view words) {
  std::string safe;
  for (const char letter : words)
    safe +=
        std::string_view("<>&\"'").find(letter) == std::string_view::npos ? text(letter) : text("&#", int{letter}, ';');
  return safe;
}

std::string table_row(const char* tag, std::initializer_list<std::string> cells) {
  std::string row = "<tr>";
  for (const std::string& cell : cells) row += text('<', tag, '>', escaped(cell), "</", tag, '>');
  return row + "</tr>\n";
}

std::string svg_label(double x, double y, const char* anchor, const std::string& words, const char* colour = "#444") {
  return text("<text x='", x, "' y='", y, "' text-anchor='", anchor, "' fill='", colour, "'>", escaped(words),
              "</text>\n");
}

std::string svg(const char* title, double height, const std::string& contents) {
  return text("<svg role='img' aria-label='", title, "' width='680' viewBox='0 0 680 ", height, "'>\n", contents,
              "</svg>\n");
}

/// Both axes are logarithmic.
std::string race_plot(const std::vector<Row>& rows) {
  std::vector<double> times;
  for (const Row& row : rows)
    times.insert(times.end(), {row.microseconds, row.nccl_ordinary_microseconds.value_or(row.microseconds)});
  const int lowest = static_cast<int>(std::floor(std::log10(std::ranges::min(times))));
  const int highest = static_cast<int>(std::floor(std::log10(std::ranges::max(times)))) + 1;
  const auto size_of_row = [](const Row& row) { return std::log2(static_cast<double>(row.bytes)); };
  const auto x = [&](const Row& row) {
    const double first = size_of_row(rows.front());
    return 90 + (500 * (size_of_row(row) - first) / std::max(size_of_row(rows.back()) - first, 1.0));
  };
  const auto y = [&](double time) { return 250 - (235 * (std::log10(time) - lowest) / (highest - lowest)); };

  std::string plot;
  for (int power = lowest; power <= highest; ++power) {
    const double time = std::pow(10.0, power);
    plot +=
        text("<path d='M75 ", y(time), "h525' stroke='#ddd'/>", svg_label(70, y(time) + 4, "end", text(time, " us")));
  }
  for (const Row& row : rows) plot += svg_label(x(row), 270, "middle", readable(row.bytes));
  const auto add_line = [&](const char* name, const char* colour, double legend_y, auto time_of) {
    std::string points;
    for (const Row& row : rows) {
      points += text(x(row), ',', y(time_of(row)), ' ');
      plot += text("<circle cx='", x(row), "' cy='", y(time_of(row)), "' r='3.5' fill='", colour, "'/>");
    }
    plot += text("<polyline points='", points, "' fill='none' stroke-width='2' stroke='", colour, "'/>",
                 svg_label(610, legend_y, "start", name, colour));
  };
  add_line("peerheap", our_colour, 40, [](const Row& row) { return row.microseconds; });
  if (rows.front().nccl_ordinary_microseconds)
    add_line("NCCL", nccl_colour, 20, [](const Row& row) { return row.nccl_ordinary_microseconds.value_or(NAN); });
  return svg("Time of an all-reduce by size", 280, plot);
}

/// A bar for each pair, so that a slow link stands out.
std::string links_plot(const std::vector<LinkFigures>& links) {
  const double fastest = std::ranges::max(links, {}, &LinkFigures::gigabytes_per_second).gigabytes_per_second;
  std::string plot;
  double top = 0;
  for (const LinkFigures& link : links) {
    const double width = 320 * link.gigabytes_per_second / fastest;
    plot += text(svg_label(100, top + 13, "end", text("ranks ", link.first, " and ", link.second)), "<rect x='108' y='",
                 top, "' height='17' width='", width, "' fill='", our_colour, "'/>",
                 svg_label(114 + width, top + 13, "start",
                           text(rounded(link.gigabytes_per_second), " GB/s, ", rounded(link.latency_microseconds),
                                " us, ", link.kind)));
    top += 22;
  }
  return svg("Bandwidth and latency of each link", top, plot);
}

std::string race_section(const Findings& findings) {
  std::string section =
      text("<h2>All-reduce</h2>\n<p>", escaped(findings.race_setting), ". Lower is better.",
           findings.nccl.empty() ? "" : " NCCL: " + escaped(findings.nccl) + '.', "</p>\n", race_plot(findings.race),
           "<table>\n", table_row("th", {"size", "algorithm", "peerheap, us", "NCCL, us", "speed-up"}));
  for (const Row& row : findings.race) {
    const auto& theirs = row.nccl_ordinary_microseconds;
    section += table_row("td", {readable(row.bytes), row.algorithm, rounded(row.microseconds),
                                theirs ? rounded(*theirs) : "", theirs ? rounded(*theirs / row.microseconds) : ""});
  }
  return section + "</table>\n";
}

}  // namespace

std::string to_html(const Findings& findings) {
  std::string page = text(
      "<!DOCTYPE html>\n<html lang='en'>\n<meta charset='utf-8'>\n<title>peerheap check</title>\n<style>", page_style,
      "</style>\n<h1>peerheap check</h1>\n<p>peerheap ", escaped(version()), ", ", findings.ranks, " ranks on ",
      findings.machines, findings.machines == 1 ? " machine, " : " machines, ", escaped(findings.hardware),
      "</p>\n<p class='verdict ", findings.failures() == 0 ? "passed" : "failed", "'>", escaped(findings.verdict()),
      "</p>\n<h2>Checks</h2>\n<table>\n", table_row("th", {"outcome", "check", "detail"}));
  for (const auto& [check, outcome, detail] : findings.checks) {
    page += text("<tr><td class='", to_string(outcome), "'>", to_string(outcome), "</td><td>", escaped(check),
                 "</td><td>", escaped(detail), "</td></tr>\n");
  }
  page += "</table>\n";
  if (!findings.links.empty()) {
    page += "<h2>Links</h2>\n<p>Bandwidth each way while both ranks send, and the latency of a flag.</p>\n";
    page += links_plot(findings.links);
  }
  if (!findings.race.empty()) page += race_section(findings);
  return page + "</html>\n";
}

}  // namespace peerheap::tool
