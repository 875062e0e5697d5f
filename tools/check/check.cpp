#include "check/check.hpp"

#include <unistd.h>

#include <filesystem>

#include "base/text.hpp"
#include "bootstrap/job.hpp"
#include "check/checker.hpp"
#include "exec/cuda/gpu.hpp"
#include "launch.hpp"

namespace peerheap::tool {
namespace {

/// Before minutes of checks, and not after them.
void refuse_unwritable(const std::string& output) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  const fs::path path = fs::weakly_canonical(fs::absolute(output, ignored), ignored);
  const auto refuse = [&](const char* why) {
    throw InvalidArgument(
        text("cannot write the report to \"", output, "\": ", why, ". Name another file with --output"));
  };
  if (!path.has_filename() || (fs::exists(path, ignored) && !fs::is_regular_file(path, ignored)))
    refuse("it is not a plain file");
  if (!fs::is_directory(path.parent_path(), ignored) || ::access(path.parent_path().c_str(), W_OK) != 0)
    refuse("its folder is missing or read-only");
}

std::unique_ptr<support::Processor> check_as_rank(const CheckOptions& options, const Join& join, int& status) {
  Checker checker(options, join);
  if (const int own = checker.run(); own != 0) status = own;  // only rank 0's can be
  return checker.release_gpu();
}

}  // namespace

int check(CheckOptions options, const std::vector<std::string>& own_command) {
  int status = 0;
  const bootstrap::Job job = bootstrap::job_from_environment();
  if (job.rank == 0) refuse_unwritable(options.output);
  if (!job.launcher.empty()) {
    if (options.ranks.value_or(job.size) != job.size)
      throw InvalidArgument(text(job.launcher, " has started ", job.size, " ranks already; leave out --ranks"));
    if (job.size < 2) throw InvalidArgument(text(job.launcher, " has started one rank, and check needs two or more"));
    check_as_rank(options, Communicator::from_env, status);
    return status;
  }

  const ThreadSettings settings;
  const int gpus = options.memory == Memory::host ? 0 : exec::gpu_count();
  const int ranks = options.ranks.value_or(std::clamp(gpus, 2, rank_limit));
  options.threads = gpus > 0 && processes_would_take_turns(Memory::cuda, ranks);
  if (options.threads) {
    run_threads(ranks, [&](const Join& join) { return check_as_rank(options, join, status); });
    return status;
  }
  settings.withdraw();
  return launch({.ranks = ranks, .grace_seconds = 30, .command = own_command});
}

}  // namespace peerheap::tool
