#include "bootstrap/job.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include "base/os/process.hpp"
#include "base/text.hpp"
#include "bootstrap/bytes.hpp"

namespace peerheap::bootstrap {

void check_rank_and_size(const char* operation, int rank, int size) {
  if (size < 1 || size > job_rank_limit) {
    throw InvalidArgument(text(operation, ": a communicator has 1 to ", job_rank_limit, " ranks, not ", size));
  }
  if (rank < 0 || rank >= size) {
    throw InvalidArgument(text(operation, ": rank ", rank, " is out of range for ", size, " ranks"));
  }
}

void check_fits_one_machine(const char* operation, int ranks) {
  if (ranks < 1 || ranks > rank_limit)
    throw InvalidArgument(
        text(operation, ": a communicator has 1 to ", rank_limit, " ranks on one machine, not ", ranks));
}

std::string place_of_process(const std::string& host_id) {
  struct stat directory{};
  const bool has_directory = ::stat(os::env("PEERHEAP_SOCKET_DIR").value_or("").c_str(), &directory) == 0;
  return text(os::machine_token(), ' ', ::geteuid(), ' ',
              has_directory ? text(directory.st_dev, ':', directory.st_ino) : os::namespace_id("net"), ' ', host_id);
}

Job job_from_all_gather(int rank, int size, const AllGather& all_gather, const std::string& host_id) {
  check_rank_and_size("from_all_gather", rank, size);
  if (!all_gather) throw InvalidArgument("from_all_gather: all_gather is empty");

  const std::uint64_t here = fingerprint(place_of_process(host_id));
  const std::string mine = pack(rank, here, os::random_token());
  std::string all(mine.size() * static_cast<std::size_t>(size), '\0');
  all_gather(std::as_bytes(std::span(mine)), std::as_writable_bytes(std::span(all)));

  Job job{"", rank, size};
  Reader in(all);
  for (int peer = 0; peer < size; ++peer) {
    const int claimed = in.get<int>();
    const auto machine = in.get<std::uint64_t>();
    if (claimed != peer || machine == 0) {
      throw InvalidArgument(text("from_all_gather: part ", peer, " of the result is not what rank ", peer, " sent"));
    }
    if (machine != here) job.layout = Layout::several_machines;
    if (machine == here && peer < rank) ++job.local_rank;
    const auto token = in.get<std::string>();
    if (peer == 0) job.id = token;
  }
  return job;
}

}  // namespace peerheap::bootstrap
