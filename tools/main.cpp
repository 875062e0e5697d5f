#include <filesystem>
#include <iostream>
#include <numeric>

#include "base/algorithms.hpp"
#include "base/data_types.hpp"
#include "base/sizes.hpp"
#include "bench/bench.hpp"
#include "bench/race.hpp"
#include "bench/tune.hpp"
#include "check/check.hpp"
#include "check/parts.hpp"
#include "command_line.hpp"
#include "drop_in.hpp"
#include "info.hpp"
#include "launch.hpp"
#include "peerheap/limits.hpp"
#include "peerheap/version.hpp"
#include "status.hpp"

namespace {

using namespace peerheap;
using namespace peerheap::tool;
using Words = std::span<const std::string>;

constexpr const char* overview = R"(usage: peerheap COMMAND [--help] | --version

Symmetric memory and stream-ordered peer communication for GPUs.

  launch   start ranks on this machine
  nccl     run a program that calls NCCL, unchanged, on peerheap
  check    test whether peerheap works on this machine, and what it gains
  info     show the GPUs, their links, and which kinds of memory work
  status   show whom each running rank waits for, and its last calls
  bench    time an operation, and check its results
  tune     measure where each algorithm is fastest on this machine, for later runs to use
)";

Option ranks_option(std::optional<int>& ranks, const char* help) {
  return {"--ranks", "N", help, [&ranks](auto word) { ranks = parse_number(word, 1, rank_limit); }, "-n"};
}

Option machines_option(std::vector<int>& machines) {
  return {"--machines", "N,...", "Makes the ranks look like machines of so many each, which NCCL joins",
          list_into(machines, [](std::string_view word) { return parse_number(word, 1, rank_limit); })};
}

/// `--machines` implies `--ranks`.
void count_ranks(std::optional<int>& ranks, const std::vector<int>& machines) {
  if (machines.empty()) return;
  const int total = std::accumulate(machines.begin(), machines.end(), 0);
  if (total > job_rank_limit || ranks.value_or(total) != total)
    throw UsageError(text("--machines has ", total, " ranks, and must have ",
                          ranks ? text(*ranks) : text("at most ", job_rank_limit)));
  ranks = total;
}

int parse_blocks(std::string_view word) { return parse_number(word, 0, 1 << 16); }

int run_launch(Words words) {
  LaunchOptions options;
  std::optional<int> ranks;
  const Command command{
      "peerheap launch -n N [OPTIONS] -- PROGRAM...",
      "Starts ranks on this machine. The exit status says if any failed.",
      {ranks_option(ranks, "How many"),
       machines_option(options.machines),
       flag("--keep-going", "Let the other ranks live when one fails", options.keep_going),
       {"--grace", "SECONDS", "The time that ranks get to exit before SIGTERM, and again before SIGKILL; 5 by default",
        [&](auto word) { options.grace_seconds = parse_number(word, 0.0, 1e6); }}},
      /*runs_a_program=*/true};
  const auto program = command.parse(words);
  if (!program) return 0;
  count_ranks(ranks, options.machines);
  if (!ranks) throw UsageError("say how many ranks, with -n");
  if (program->empty()) throw UsageError("name the program to run");
  options.ranks = *ranks;
  options.command = *program;
  return launch(options);
}

int run_nccl(Words words) {
  bool prints_path = false;
  const Command command{"peerheap nccl -- PROGRAM... | --path",
                        "Runs a program, and those that it starts, with peerheap's libnccl.so.2 in place of NVIDIA's.",
                        {flag("--path", "Print where that library is", prints_path)},
                        /*runs_a_program=*/true};
  const auto program = command.parse(words);
  if (!program) return 0;
  if (prints_path != program->empty()) throw UsageError("name the program to run, or else give --path");
  if (!prints_path) return run_with_drop_in(*program);
  std::cout << drop_in_path() << '\n';
  return 0;
}

std::vector<Option> bench_options(BenchOptions& options) {
  const Choices<Memory> memories{{Memory::cuda, Memory::pinned, Memory::nccl, Memory::host}};
  std::vector<DataType> of_nccl = reducible_types();
  std::erase_if(of_nccl, [](DataType type) { return info_of(type).nccl_code < 0; });
  const Choices<DataType> types{of_nccl};
  const Choices<Buffers> buffers{{Buffers::ordinary, Buffers::symmetric}};
  const Choices<Algorithm> algorithms{values_of<Algorithm>()};
  return {
      ranks_option(options.ranks, "How many; 2 by default"),
      machines_option(options.machines),
      {"--sizes", "SIZE,...",
       "Bytes a rank, a shard or a face, such as 8,1K,32M; without it, halo adds the shapes of apex's test",
       list_into(options.sizes, parse_size)},
      {"--tokens", "N,...", "For experts, in place of sizes: a rank's tokens; 1,16,128 by default",
       list_into(options.expert_shape.tokens,
                 [](std::string_view word) { return static_cast<std::size_t>(parse_number(word, 1, 1 << 20)); })},
      {"--experts", "N", "For experts: how many; 256 by default",
       [&options](auto word) { options.expert_shape.experts = parse_number(word, 1, expert_limit); }},
      {"--top-k", "N", "For experts: how many a token names; 8 by default",
       [&options](auto word) { options.expert_shape.top_k = parse_number(word, 1, top_k_limit); }},
      {"--hidden", "N", "For experts: a token's width; 7168 by default",
       [&options](auto word) {
         options.expert_shape.hidden = static_cast<std::size_t>(parse_number(word, 1, 1 << 20));
       }},
      {"--memory", memories.names(), "Of the heap; cuda by default if there is a GPU",
       [&options, memories](auto word) { options.memory = memories(word); }},
      {"--dtype", types.names(), "bfloat16 by default on a GPU and for halo, else float32",
       [&options, types](auto word) { options.type = types(word); }},
      {"--buffers", buffers.names() + ",...",
       "Where the arrays lie; symmetric by default, and always ordinary for halo and send-recv",
       list_into(options.buffers, buffers)},
      {"--algorithm", algorithms.names() + ",...", "Forces the choice", list_into(options.algorithms, algorithms)},
      {"--max-blocks", "N,...", "Caps the blocks; 0 is the default cap", list_into(options.max_blocks, parse_blocks)},
      flag("--threads", "Run ranks as threads; the default if they share a GPU without MPS", options.threads),
      flag("--eager", "Time eager calls instead of a graph's replay", options.eager),
      flag("--no-dependent-launch", "Start each kernel only once the last has ended", options.no_dependent_launch),
      flag("--no-nccl", "Leave out NCCL's column", options.no_nccl),
      flag("--drop-in", "Give NCCL's column to peerheap's own libnccl.so.2", options.drop_in),
      {"--nccl-blocks", "N", "Caps NCCL's blocks", [&options](auto word) { options.nccl_blocks = parse_blocks(word); }},
      flag("--json", "Print JSON instead of a table", options.json)};
}

/// What starts another rank of this program.
std::vector<std::string> own_command(const char* name, Words words) {
  std::vector<std::string> command{std::filesystem::read_symlink("/proc/self/exe"), name};
  command.insert(command.end(), words.begin(), words.end());
  return command;
}

int run_bench(Words words) {
  const std::string operations =
      "all-reduce, all-gather, reduce-scatter, all-to-all, broadcast, reduce, put, halo, send-recv or experts";
  const std::string summary =
      "Times an operation, and checks its results. Every combination of the lists is measured.\nOPERATION is " +
      operations + '.';
  BenchOptions options;
  const auto operands = Command{"peerheap bench OPERATION [OPTIONS]", summary, bench_options(options)}.parse(words);
  if (!operands) return 0;
  options.operation = operands->size() == 1 ? operands->front() : "";
  count_ranks(options.ranks, options.machines);
  const bool halo = options.operation == "halo";
  const bool messages = options.operation == "send-recv";
  if (!halo && !messages && options.operation != "all-reduce" && options.operation != "put" &&
      options.operation != "experts" && !collective_named(options.operation))
    throw UsageError("name one operation: " + operations);
  if (options.sizes.empty()) {
    options.sizes = {kib, 16 * kib, 128 * kib, mib, (halo ? 8 : 32) * mib};
    if (messages) options.sizes.back() = 64 * mib;
    options.apex_shapes = halo;
  }
  return bench(options, own_command("bench", words));
}

int run_tune(Words words) {
  BenchOptions options;
  std::vector<Option> known = bench_options(options);
  std::erase_if(
      known, [](const Option& it) { return it.name != "--ranks" && it.name != "--memory" && it.name != "--threads"; });
  known.push_back({"--sizes", "SIZE,...", "Those to measure; by default the powers of two from 1K to 4M",
                   list_into(options.sizes, parse_size)});
  known.push_back({"--output", "FILE", "By default the file that communicators load",
                   [&](auto word) { options.tuning_file = word; }});
  const auto operands =
      Command{"peerheap tune [OPTIONS]",
              "Measures where each algorithm is fastest for this many ranks, and adds that to the tuning file.", known}
          .parse(words);
  if (!operands) return 0;
  if (!operands->empty()) throw UsageError("tune takes only options");
  if (options.sizes.empty()) {
    for (std::size_t bytes = kib; bytes <= 4 * mib; bytes *= 2) options.sizes.push_back(bytes);
  }
  options.tuning_file = prepare_to_tune(options.tuning_file);
  std::vector<std::string> command = own_command("tune", words);
  command.insert(command.end(), {"--output", *options.tuning_file});
  return bench(options, command);
}

int run_check(Words words) {
  CheckOptions options;
  const Choices<Memory> memories{{Memory::cuda, Memory::pinned, Memory::nccl, Memory::host}};
  const Command command{
      "peerheap check [OPTIONS]",
      "Verifies every operation, the order of writes and the report of a dead rank, measures the "
      "links, and races NCCL.\n"
      "The exit status is 1 if anything is wrong. For several machines, start it with your launcher.",
      {{"--ranks", "N", "How many; by default one for each GPU, and at least 2",
        [&](auto word) { options.ranks = parse_number(word, 2, rank_limit); }, "-n"},
       {"--memory", memories.names(), "Only this kind; by default each that is usable",
        [&](auto word) { options.memory = memories(word); }},
       {"--output", "FILE", "The HTML report; " + options.output + " by default",
        [&](auto word) { options.output = word; }},
       {"--deadline", "SECONDS", "The time for each check, after which it reports what it has; 90 by default",
        [&](auto word) { options.deadline = std::chrono::seconds(parse_number(word, 1, 1'000'000)); }},
       flag("--json", "Print JSON instead of text", options.json)}};
  const auto operands = command.parse(words);
  if (!operands) return 0;
  if (!operands->empty()) throw UsageError("check takes only options");
  return check(options, own_command("check", words));
}

/// For a command that only prints.
int run_report(Words words, const std::string& name, const char* summary, void (*print)(std::ostream&)) {
  const auto operands = Command{"peerheap " + name, summary}.parse(words);
  if (operands && !operands->empty()) throw UsageError(name + " takes no arguments");
  if (operands) print(std::cout);
  return 0;
}

int run(Words words) {
  if (words.empty()) throw UsageError("name a command: launch, nccl, check, info, status, bench or tune");
  const std::string& command = words.front();
  if (command == "launch") return run_launch(words.subspan(1));
  if (command == "nccl") return run_nccl(words.subspan(1));
  if (command == "bench") return run_bench(words.subspan(1));
  if (command == "check") return run_check(words.subspan(1));
  if (command == losing_command) return run_losing_rank();
  if (command == "tune") return run_tune(words.subspan(1));
  if (command == "info")
    return run_report(words.subspan(1), command, "Shows the GPUs, their links, and which kinds of memory work.",
                      print_info);
  if (command == "status") {
    return run_report(words.subspan(1), command,
                      "Shows each rank that you have on this machine: whom it waits for, and its last calls.",
                      print_status);
  }
  if (command == "--version") {
    std::cout << version() << '\n';
  } else if (command == "--help" || command == "-h") {
    std::cout << overview;
  } else {
    throw UsageError(text("there is no command ", command));
  }
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run(std::vector<std::string>(argv + 1, argv + argc));
  } catch (const UsageError& error) {
    std::cerr << text("peerheap: ", error.what(), "\nAdd --help to see the usage.\n");
    return 2;
  } catch (const std::exception& error) {
    std::cerr << text("peerheap: ", error.what(), '\n');
    return 1;
  }
}
