// Where rank 0 of a job on several machines listens for the others.
#include "base/os/process.hpp"
#include "base/text.hpp"
#include "bootstrap/bytes.hpp"
#include "bootstrap/job.hpp"
#include "bootstrap/meeting_address.hpp"

namespace peerheap::bootstrap {
namespace {

/// The first of a list such as "gpu[08-11,15]-ib,cpu1".
std::string first_of_slurms(std::string_view list) {
  std::string host;
  while (!list.empty() && list.front() != ',') {
    if (list.front() == '[') {
      host += list.substr(1, list.find_first_of(",-]") - 1);
      list.remove_prefix(std::min(list.find(']'), list.size() - 1));
    } else {
      host += list.front();
    }
    list.remove_prefix(1);
  }
  return host;
}

/// The first of such as "2871.0;tcp://10.1.0.4,172.17.0.1:41123".
std::string first_of_open_mpis(std::string_view uri) {
  const std::size_t start = uri.find("tcp://");
  if (start == std::string_view::npos) return "";
  uri.remove_prefix(start + 6);
  return std::string(uri.substr(0, uri.find_first_of(",:")));
}

/// Below those that Linux hands out by itself.
int port_for(std::initializer_list<const char*> names) {
  std::string job;
  for (const char* name : names) job += os::env(name).value_or("") + ' ';
  return 20000 + static_cast<int>(fingerprint(job) % 12000);
}

}  // namespace

bool is_loopback(const std::string& host) { return host == "localhost" || host == "::1" || host.starts_with("127."); }

std::string root_address(const Job& job) {
  if (const auto given = os::env("PEERHEAP_ROOT")) return *given;
  if (const auto given = MeetingAddress::of_user()) return *given;
  // Under another launcher, a loopback address is left over from something else.
  const bool named_by_master = job.id.find("MASTER_ADDR") != std::string::npos;
  if (const auto host = os::env("MASTER_ADDR");
      host && os::env("MASTER_PORT") && (named_by_master || !is_loopback(*host))) {
    const int port = os::env_integer("MASTER_PORT", 1, 65534).value_or(0) + 1;
    return host->find(':') != std::string::npos ? text('[', *host, "]:", port) : text(*host, ':', port);
  }
  const bool mpirun = job.launcher == "Open MPI";
  const int port =
      mpirun ? port_for({"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}) : port_for({"SLURM_JOB_ID", "SLURM_STEP_ID"});
  // Under mpirun, Slurm's step is that of its daemons, which leaves out the first machine.
  const char* nodes = mpirun ? "SLURM_JOB_NODELIST" : "SLURM_STEP_NODELIST";
  std::string host = first_of_slurms(os::env(nodes).value_or(""));
  if (host.empty()) host = first_of_open_mpis(os::env("OMPI_MCA_orte_hnp_uri").value_or(""));
  if (host.empty()) {
    throw InvalidArgument(
        "the job spans machines, and its launcher does not say where rank 0 is; set PEERHEAP_ROOT on all ranks to that "
        "machine's name and a free port, such as node1:29600");
  }
  return text(host, ':', port);
}

}  // namespace peerheap::bootstrap
