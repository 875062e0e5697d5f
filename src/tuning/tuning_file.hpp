// The switch points that `peerheap tune` has measured, and the file that holds them. docs/devices.md has its format.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "base/algorithms.hpp"
#include "base/link.hpp"

namespace peerheap::tuning {

/// An algorithm, and the largest message or shard that it takes.
struct SizeRange {
  Algorithm algorithm;
  std::size_t up_to;

  bool operator==(const SizeRange&) const = default;
};

inline constexpr std::array tuned_operations{Operation::all_reduce, Operation::all_gather, Operation::reduce_scatter,
                                             Operation::all_to_all};

struct Tuning {
  static constexpr int version = 2;  // that it writes

  struct Key {
    Link link;
    int ranks;
    Operation operation;
    bool symmetric;

    auto operator<=>(const Key&) const = default;
  };

  std::string gpu;  // the models that were measured; empty if none was
  std::string cpu;
  std::map<Key, std::vector<SizeRange>> entries;  // by rising size

  /// Reads every version. Throws InvalidArgument, with the line and what is wrong with it.
  static Tuning parse(std::string_view contents);
  [[nodiscard]] std::string format() const;

  /// `automatic` where nothing has been measured.
  [[nodiscard]] Algorithm choose(const Key& key, std::size_t bytes) const;
};

/// PEERHEAP_TUNING, or else the user's. Nothing if that variable says "none", or there is no home.
std::optional<std::filesystem::path> tuning_path();

/// Nothing if there is no such file. Throws InvalidArgument if it cannot be read, or is damaged.
std::optional<Tuning> read_tuning(const std::filesystem::path& path);

/// Replaces the file whole or not at all. Throws Error.
void write_tuning(const std::filesystem::path& path, const Tuning& tuning);

/// The user's, if it fits this processor: the GPU of that model, or the CPU for none. Else `warning` says why not.
Tuning load_tuning(const std::optional<std::string>& gpu, std::string& warning);

}  // namespace peerheap::tuning
