#include <CLI/CLI.hpp>
#include <filesystem>
#include <iostream>
#include <map>

#include "bench/bench.hpp"
#include "info.hpp"
#include "launch.hpp"
#include "os/sizes.hpp"
#include "peerheap/limits.hpp"
#include "peerheap/version.hpp"

namespace {

using namespace peerheap;
using namespace peerheap::tool;

/// Accepts the names that `to_string` gives, and nothing else.
template <class Enum>
CLI::Validator one_of(std::initializer_list<Enum> values) {
  std::map<std::string, int> numbers;
  std::string names;
  for (const Enum value : values) {
    numbers[to_string(value)] = static_cast<int>(value);
    names += (names.empty() ? "" : "|") + std::string(to_string(value));
  }
  return {[numbers, names](std::string& word) -> std::string {
            if (!numbers.contains(word)) return word + " is not one of " + names;
            word = std::to_string(numbers.at(word));
            return {};
          },
          names};
}

CLI::App* add_launch(CLI::App& app, LaunchOptions& options) {
  CLI::App* command = app.add_subcommand("launch", "Start ranks on this machine: launch -n 4 -- PROGRAM...");
  command->add_option("-n,--ranks", options.ranks, "How many")->required()->check(CLI::Range(1, rank_limit));
  command->add_flag("--keep-going", options.keep_going, "Let the other ranks live when one fails");
  command
      ->add_option("--grace", options.grace_seconds,
                   "Seconds that ranks get to exit before SIGTERM, and again before SIGKILL")
      ->capture_default_str()
      ->check(CLI::Range(0.0, 1e6));
  command->add_option("program", options.command, "The program and its arguments")->required();
  command->positionals_at_end();
  return command;
}

CLI::App* add_bench(CLI::App& app, BenchOptions& options) {
  CLI::App* command = app.add_subcommand("bench", "Time an operation, and check its results");
  const auto list = [&](const char* name, auto& values, const char* help) {
    return command->add_option(name, values, help)->delimiter(',')->allow_extra_args(false)->type_name("LIST");
  };
  command->add_option("operation", options.operation)->required()->check(CLI::IsMember({"all-reduce", "put"}));
  command->add_option("-n,--ranks", options.ranks, "How many; 2 by default")->check(CLI::Range(1, rank_limit));
  list("--sizes", options.sizes, "Bytes a rank, such as 8,1K,32M")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/false).description(""))
      ->check(CLI::Range(std::size_t{0}, byte_limit).description(""));
  command->add_option("--memory", options.memory, "Of the heap; cuda by default if there is a GPU")
      ->transform(one_of({Memory::cuda, Memory::pinned, Memory::host}));
  command
      ->add_option_function<DataType>(
          "--dtype", [&](DataType type) { options.type = type; }, "bfloat16 by default on a GPU, float32 on the CPU")
      ->transform(one_of({DataType::float16, DataType::bfloat16, DataType::float32, DataType::float64, DataType::int32,
                          DataType::int64}));
  list("--buffers", options.buffers, "Where the arrays lie; symmetric by default")
      ->transform(one_of({Buffers::ordinary, Buffers::symmetric}));
  list("--algorithm", options.algorithms, "Forces the choice")
      ->transform(one_of({Algorithm::automatic, Algorithm::push, Algorithm::one_shot, Algorithm::two_shot}));
  list("--max-blocks", options.max_blocks, "Caps the blocks; 0 is the default cap")
      ->check(CLI::Range(0, 1 << 16).description(""));
  command->add_flag("--threads", options.threads, "Run ranks as threads; the default if they share a GPU without MPS");
  command->add_flag("--eager", options.eager, "Time eager calls instead of a graph's replay");
  command->add_flag("--no-dependent-launch", options.no_dependent_launch,
                    "Start each kernel only once the last has ended");
  command->add_flag("--no-nccl", options.no_nccl, "Leave out NCCL's column");
  command->add_option("--nccl-blocks", options.nccl_blocks, "Caps NCCL's blocks")
      ->check(CLI::Range(1, 1 << 16).description(""));
  command->add_flag("--json", options.json, "Print JSON instead of a table");
  return command;
}

int run(int argc, char** argv) {
  CLI::App app("Symmetric memory and stream-ordered peer communication for GPUs", "peerheap");
  app.set_version_flag("--version", version());
  app.require_subcommand(1);
  LaunchOptions launch_options;
  BenchOptions bench_options;
  const CLI::App* launching = add_launch(app, launch_options);
  const CLI::App* benching = add_bench(app, bench_options);
  app.add_subcommand("info", "Show the GPUs, their links, and which kinds of memory work");

  // What follows "--" belongs to the ranks' program, word for word.
  std::vector<std::string> words(argv, argv + argc);
  const auto dashes = std::ranges::find(words, "--");
  const bool has_program = dashes != words.end() && dashes + 1 != words.end() && words.at(1) == "launch";
  if (has_program) app.get_subcommand("launch")->get_option("program")->required(false);
  CLI11_PARSE(app, has_program ? static_cast<int>(dashes - words.begin()) : argc, argv);

  if (*launching) {
    if (has_program)
      launch_options.command.insert(launch_options.command.end(), dashes + (launch_options.command.empty() ? 1 : 0),
                                    words.end());
    return launch(launch_options);
  }
  if (*benching) {
    words.front() = std::filesystem::read_symlink("/proc/self/exe");
    return bench(bench_options, words);
  }
  print_info(std::cout);
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << std::string("peerheap: ") + error.what() + '\n';
    return 1;
  }
}
