#include "tuning/tuning_file.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <fstream>
#include <iterator>
#include <sstream>
#include <vector>

#include "base/os/file.hpp"
#include "base/os/process.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"
#include "peerheap/errors.hpp"

namespace peerheap::tuning {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

Words words_of(const std::string& line) {
  std::istringstream in(line.substr(0, line.find('#')));
  return {std::istream_iterator<std::string>(in), {}};
}

/// With single spaces, as the file gives it back.
std::string model_name(std::span<const std::string> words) {
  std::string name;
  for (const std::string& word : words) name += (name.empty() ? "" : " ") + word;
  return name;
}

std::size_t whole_number(const std::string& word, std::size_t least, std::size_t most) {
  std::size_t number = 0;
  const auto [stop, error] = std::from_chars(word.data(), word.data() + word.size(), number);
  if (error != std::errc() || stop != word.data() + word.size() || number < least || number > most)
    throw InvalidArgument(text('"', word.substr(0, 40), "\" is not a number from ", least, " to ", most));
  return number;
}

/// Version 1 has two columns: the most bytes for push, and for one_shot. Only all-reduce heeds the second.
std::vector<SizeRange> ranges_by_position(Operation operation, std::span<const std::string> words) {
  if (words.size() != 2) throw InvalidArgument("it does not end in two numbers of bytes");
  const std::size_t push = whole_number(words[0], 0, byte_limit);
  const std::size_t one_shot = whole_number(words[1], push, byte_limit);
  if (operation != Operation::all_reduce) return {{Algorithm::push, push}, {Algorithm::one_shot, byte_limit}};
  return {{Algorithm::push, push}, {Algorithm::one_shot, one_shot}, {Algorithm::two_shot, byte_limit}};
}

/// Such as "push=4096 one_shot=max".
std::vector<SizeRange> ranges_by_name(Operation operation, std::span<const std::string> words) {
  const std::vector<Algorithm> known = algorithms_of(operation);
  std::vector<SizeRange> ranges;
  for (const std::string& word : words) {
    const std::size_t equals = word.find('=');
    if (equals == std::string::npos)
      throw InvalidArgument(text('"', word.substr(0, 40), "\" is not ALGORITHM=BYTES, without spaces"));
    const auto algorithm =
        std::ranges::find_if(known, [&](Algorithm it) { return word.substr(0, equals) == to_string(it); });
    if (algorithm == known.end())
      throw InvalidArgument(
          text(to_string(operation), " has no algorithm \"", word.substr(0, std::min<std::size_t>(equals, 40)), '"'));
    const std::string limit = word.substr(equals + 1);
    ranges.push_back({*algorithm, limit == "max"
                                      ? byte_limit
                                      : whole_number(limit, ranges.empty() ? 0 : ranges.back().up_to, byte_limit)});
  }
  return ranges;
}

void add_entry(Tuning& tuning, std::size_t version, const Words& words) {
  const auto* link = std::ranges::find_if(table_of<Link>, [&](const LinkInfo& it) { return words[0] == it.name; });
  if (link == table_of<Link>.end() || words.size() < 5)
    throw InvalidArgument("it is no entry of five or more words that starts with a link");
  const auto* operation =
      std::ranges::find_if(tuned_operations, [&](Operation it) { return words[2] == to_string(it); });
  if (operation == tuned_operations.end()) throw InvalidArgument("it names no operation that is tuned");
  if (words[3] != "symmetric" && words[3] != "ordinary")
    throw InvalidArgument("the memory is neither symmetric nor ordinary");
  const Tuning::Key key{link->value, static_cast<int>(whole_number(words[1], 1, rank_limit)), *operation,
                        words[3] == "symmetric"};
  const auto ranges = (version == 1 ? ranges_by_position : ranges_by_name)(*operation, std::span(words).subspan(4));
  if (!tuning.entries.emplace(key, ranges).second) throw InvalidArgument("an earlier line has the same case");
}

std::size_t version_in(const Words& words) {
  if (words.size() != 3 || words[0] != "peerheap" || words[1] != "tuning")
    throw InvalidArgument("it does not start as a tuning file does");
  const std::size_t version = whole_number(words[2], 1, 1'000'000);
  if (version > Tuning::version)
    throw InvalidArgument(text("it has version ", version, ", and this release reads up to version ", Tuning::version));
  return version;
}

}  // namespace

Tuning Tuning::parse(std::string_view contents) {
  if (contents.starts_with("\xEF\xBB\xBF")) contents.remove_prefix(3);
  std::istringstream in{std::string(contents)};
  Tuning tuning;
  std::size_t file_version = 0;
  bool ended = false;
  int number = 0;
  for (std::string line; std::getline(in, line);) {
    ++number;
    const Words words = words_of(line);
    if (words.empty()) continue;
    try {
      if (ended) throw InvalidArgument("it comes after the end");
      if (file_version == 0) {
        file_version = version_in(words);
      } else if (words[0] == "gpu" || words[0] == "cpu") {
        (words[0] == "gpu" ? tuning.gpu : tuning.cpu) = model_name(std::span(words).subspan(1));
      } else if (words == Words{"end"}) {
        ended = true;
      } else {
        add_entry(tuning, file_version, words);
      }
    } catch (const InvalidArgument& error) {
      throw InvalidArgument(text("line ", number, ": ", error.what()));
    }
  }
  if (!ended)
    throw InvalidArgument(file_version != 0 ? "it has been cut short, since its last line is not \"end\""
                                            : "it is empty");
  for (const auto& [key, points] : tuning.entries) {
    if ((key.link == Link::cpu ? tuning.cpu : tuning.gpu).empty())
      throw InvalidArgument("it does not name the hardware that was measured");
  }
  return tuning;
}

std::string Tuning::format() const {
  std::string contents = text("peerheap tuning ", version, '\n');
  if (!gpu.empty()) contents += "gpu " + gpu + '\n';
  if (!cpu.empty()) contents += "cpu " + cpu + '\n';
  contents += "# link, ranks, operation, memory, and each algorithm with the most bytes that it takes\n";
  for (const auto& [key, ranges] : entries) {
    contents += text(row_of(key.link)->name, ' ', key.ranks, ' ', to_string(key.operation),
                     key.symmetric ? " symmetric" : " ordinary");
    for (const auto& [algorithm, up_to] : ranges)
      contents += text(' ', to_string(algorithm), '=', up_to == byte_limit ? "max" : text(up_to));
    contents += '\n';
  }
  return contents + "end\n";
}

Algorithm Tuning::choose(const Key& key, std::size_t bytes) const {
  const auto entry = entries.find(key);
  if (entry == entries.end()) return Algorithm::automatic;
  const auto range = std::ranges::lower_bound(entry->second, bytes, {}, &SizeRange::up_to);
  return range != entry->second.end() ? range->algorithm : Algorithm::automatic;
}

std::optional<fs::path> tuning_path() {
  if (const auto chosen = os::env("PEERHEAP_TUNING"))
    return *chosen == "none" ? std::nullopt : std::optional<fs::path>(*chosen);
  if (const auto settings = os::env("XDG_CONFIG_HOME")) return fs::path(*settings) / "peerheap/tuning.txt";
  if (const auto home = os::env("HOME")) return fs::path(*home) / ".config/peerheap/tuning.txt";
  return std::nullopt;
}

std::optional<Tuning> read_tuning(const fs::path& path) {
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (status.type() == fs::file_type::not_found) return std::nullopt;
  if (error) throw InvalidArgument("it cannot be read: " + error.message());
  if (!fs::is_regular_file(status) || fs::file_size(path, error) > mib)
    throw InvalidArgument("it is not a small, plain file");
  std::ifstream in(path, std::ios::binary);
  if (!in) throw InvalidArgument("it cannot be read");
  return Tuning::parse(std::string(std::istreambuf_iterator<char>(in), {}));
}

void write_tuning(const fs::path& path, const Tuning& tuning) { os::replace_file(path, tuning.format()); }

Tuning load_tuning(const std::optional<std::string>& gpu, std::string& warning) {
  const auto path = tuning_path();
  if (!path) return {};
  try {
    const std::optional<Tuning> tuning = read_tuning(*path);
    if (!tuning && os::env("PEERHEAP_TUNING")) throw InvalidArgument("there is no such file");
    if (!tuning) return {};
    const std::string& measured = gpu ? tuning->gpu : tuning->cpu;
    const std::string present = model_name(words_of(gpu ? *gpu : os::cpu_model()));
    if (!measured.empty() && measured != present)
      throw InvalidArgument(text("it was measured on ", measured, ", and this is ", present));
    return *tuning;
  } catch (const InvalidArgument& error) {
    std::error_code ignored;
    warning = text("the tuning file ", path->string(), " is ignored: ", error.what(),
                   std::filesystem::exists(*path, ignored) ? ". Mend or remove it, and run `peerheap tune`" : "");
    return {};
  }
}

}  // namespace peerheap::tuning
