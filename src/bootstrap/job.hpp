// Who this process is among the ranks of a job.
#pragma once

#include <string>
#include <vector>

#include "base/os/process.hpp"
#include "peerheap/communicator.hpp"

namespace peerheap::bootstrap {

/// As far as the launcher says.
enum class Layout : std::uint8_t { one_machine, several_machines, unknown };

struct Job {
  std::string id;  // the same on all ranks of a machine, and on no other job's that runs there at the same time
  int rank = 0;
  int size = 1;
  std::string launcher{};  // for people to read; empty if there is none
  Layout layout = Layout::one_machine;
  int local_rank = 0;       // this rank's number on its machine, as far as the launcher says
  std::string global_id{};  // the part of `id` that is the same on all machines
  std::string socket_directory = os::env("PEERHEAP_SOCKET_DIR").value_or("");
  std::vector<int> names{};  // of the ranks, for errors, if this is one machine's part of a job

  [[nodiscard]] int name(int peer) const {
    return peer >= 0 && peer < std::ssize(names) ? names[static_cast<unsigned>(peer)] : peer;
  }
};

/// Throws InvalidArgument unless the rank and size can be those of a communicator.
void check_rank_and_size(const char* operation, int rank, int size);
void check_fits_one_machine(const char* operation, int ranks);

/// Reads the variables of the innermost launcher. Throws InvalidArgument if they are malformed or ambiguous.
Job job_from_environment();

Job job_from_all_gather(int rank, int size, const AllGather& all_gather, const std::string& host_id);

/// Such as "node1:29501", from the launcher's variables. Throws InvalidArgument if they do not say.
std::string root_address(const Job& job);

/// Whether the name is one that every machine has for itself.
bool is_loopback(const std::string& host);

/// Equal for ranks that can reach each other's sockets and have the same `host_id`. Those count as one machine, and two
/// containers that cannot count as two.
std::string place_of_process(const std::string& host_id);

}  // namespace peerheap::bootstrap
