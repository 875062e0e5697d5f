#include "bench/report.hpp"

#include <algorithm>
#include <iomanip>

#include "base/sizes.hpp"
#include "base/text.hpp"
#include "bench/json.hpp"
#include "peerheap/version.hpp"

namespace peerheap::tool {
namespace {

constexpr int json_version = 1;

double gigabytes_a_second(const Row& row) { return static_cast<double>(row.bytes) / row.microseconds / 1e3; }

Json case_json(const CaseFigures& figures) {
  return Json::object({{"shape", figures.shape},
                       {"payload_bytes", figures.payload_bytes},
                       {"workspace_bytes", figures.workspace_bytes},
                       {"copy_microseconds", figures.copy_microseconds}});
}

}  // namespace

std::string readable(std::size_t bytes) {
  if (bytes >= mib && bytes % mib == 0) return text(bytes / mib, " MiB");
  return bytes >= kib && bytes % kib == 0 ? text(bytes / kib, " KiB") : text(bytes, " B");
}

void print_table(std::ostream& out, const Report& report) {
  out << report.operation << " of " << report.type << " on " << report.ranks << " ranks ("
      << (report.threads ? "threads" : "processes") << (report.under_mps ? " under MPS" : "") << "), " << report.memory
      << " memory, " << report.hardware << '\n';
  if (report.ranks_on_gpu > 0) {
    out << (report.in_graph ? "graph replay" : "eager calls") << ", dependent launch "
        << (report.dependent_launch ? "on" : "off") << '\n';
  }
  if (report.ranks_on_gpu > 1)
    out << report.ranks_on_gpu << " ranks share one GPU: these figures say nothing of a link between GPUs\n";
  if (report.machines > 1)
    out << "they pretend to be on " << report.machines << " machines: these figures say nothing of a network\n";
  if (!report.nccl.empty()) out << "NCCL: " << report.nccl << '\n';

  const bool raced = std::ranges::any_of(report.rows, [](const Row& row) { return row.nccl_microseconds.has_value(); });
  const auto line = [&](const auto&... cells) { ((out << std::setw(11) << cells), ...); };
  out << '\n' << std::fixed << std::setprecision(2);
  const bool cases = !report.rows.empty() && report.rows.front().figures;
  if (cases) out << std::setw(16) << "shape";
  line("size", cases ? "workspace" : "buffers", "algorithm", "blocks", "sent/rank", "us", cases ? "copy us" : "GB/s");
  if (raced) line("NCCL us", "speed-up");
  for (const Row& row : report.rows) {
    out << '\n';
    if (row.figures) out << std::setw(16) << row.figures->shape;
    line(readable(row.bytes), row.figures ? readable(row.figures->workspace_bytes) : row.buffers, row.algorithm,
         row.blocks, readable(row.bytes_sent), row.microseconds,
         row.figures ? row.figures->copy_microseconds : gigabytes_a_second(row));
    if (row.nccl_microseconds) line(*row.nccl_microseconds, *row.nccl_microseconds / row.microseconds);
  }
  out << "\n\nEvery run's result was checked.\n";
}

void print_json(std::ostream& out, const Report& report) {
  std::vector<Json> results;
  results.reserve(report.rows.size());
  for (const Row& row : report.rows) {
    results.push_back(Json::object({{"bytes", row.bytes},
                                    {"buffers", row.buffers},
                                    {"algorithm", row.algorithm},
                                    {"blocks", row.blocks},
                                    {"bytes_sent", row.bytes_sent},
                                    {"microseconds", row.microseconds},
                                    {"gigabytes_per_second", gigabytes_a_second(row)},
                                    {"nccl_microseconds", row.nccl_microseconds},
                                    {"nccl_ordinary_microseconds", row.nccl_ordinary_microseconds},
                                    {"case", row.figures ? case_json(*row.figures) : Json::null()}}));
  }
  const Json whole = Json::object({{"version", json_version},
                                   {"peerheap", version()},
                                   {"operation", report.operation},
                                   {"hardware", report.hardware},
                                   {"memory", report.memory},
                                   {"dtype", report.type},
                                   {"ranks", report.ranks},
                                   {"machines", report.machines},
                                   {"ranks_are", report.threads ? "threads" : "processes"},
                                   {"shared_gpu", report.ranks_on_gpu > 1},
                                   {"mps", report.under_mps},
                                   {"graph", report.in_graph},
                                   {"dependent_launch", report.dependent_launch},
                                   {"nccl", report.nccl},
                                   {"results", Json::array(results)}});
  out << whole.str() << '\n';
}

}  // namespace peerheap::tool
