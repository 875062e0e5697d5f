#include "base/os/file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include "base/os/fd.hpp"
#include "base/os/process.hpp"
#include "base/text.hpp"
#include "peerheap/errors.hpp"

namespace peerheap::os {

namespace fs = std::filesystem;

void replace_file(const fs::path& path, const std::string& contents) {
  std::error_code error;
  const fs::path target = fs::weakly_canonical(fs::absolute(path), error);  // a link stays a link
  if (!error) fs::create_directories(target.parent_path(), error);
  const fs::path draft = target.string() + '.' + random_token();
  if (!error) {
    const Fd file(::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    errno = file ? ENOSPC : errno;  // what a short write means
    if (!file || ::write(file.get(), contents.data(), contents.size()) != std::ssize(contents) ||
        ::fsync(file.get()) != 0)
      error = {errno, std::generic_category()};
  }
  if (std::error_code absent; !error && fs::exists(target, absent))
    fs::permissions(draft, fs::status(target, absent).permissions(), error);
  if (!error) fs::rename(draft, target, error);
  if (!error) return;
  ::unlink(draft.c_str());
  throw Error(text("cannot write ", path.string(), ": ", error.message()));
}

}  // namespace peerheap::os
