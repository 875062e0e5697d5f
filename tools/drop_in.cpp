#include "drop_in.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <iostream>

#include "base/os/process.hpp"
#include "base/text.hpp"
#include "peerheap/errors.hpp"

namespace peerheap::tool {
namespace {

void set_variable(const char* name, const std::string& value) {
  ::setenv(name, value.c_str(), 1);  // NOLINT(concurrency-mt-unsafe): there is one thread
}

}  // namespace

std::string drop_in_path() {
  const auto file =
      std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() / "lib/peerheap-nccl/libnccl.so.2";
  if (!exists(file)) throw Error(text("the drop-in library is missing from this installation: ", file.string()));
  return file;
}

int run_with_drop_in(std::vector<std::string> command) {
  const std::filesystem::path file = drop_in_path();
  if (file.string().find_first_of(":;") != std::string::npos)
    throw Error(text("the loader cannot be given ", file.string(), ", since that path has a colon or a semicolon"));

  // LD_PRELOAD splits at spaces, and LD_LIBRARY_PATH does not.
  const bool has_space = file.string().find(' ') != std::string::npos;
  const auto search = os::env("LD_LIBRARY_PATH");
  if (has_space) set_variable("LD_LIBRARY_PATH", file.parent_path().string() + (search ? ':' + *search : ""));
  const auto preloaded = os::env("LD_PRELOAD");
  set_variable("LD_PRELOAD", (has_space ? file.filename() : file).string() + (preloaded ? ':' + *preloaded : ""));

  // These engines load NCCL by a path. One that the user has given them is where communicators are passed on to.
  for (const char* name : {"VLLM_NCCL_SO_PATH", "SGLANG_NCCL_SO_PATH"}) {
    const auto theirs = os::env(name);
    if (theirs && !os::env("PEERHEAP_NCCL_LIBRARY")) set_variable("PEERHEAP_NCCL_LIBRARY", *theirs);
    set_variable(name, file);
  }

  std::vector<char*> words(command.size() + 1);
  std::ranges::transform(command, words.begin(), [](std::string& word) { return word.data(); });
  ::execvp(words.front(), words.data());
  const int cause = errno;
  std::cerr << text("peerheap nccl: cannot run ", command.front(), ": ", std::generic_category().message(cause), '\n');
  return cause == ENOENT ? 127 : 126;
}

}  // namespace peerheap::tool
