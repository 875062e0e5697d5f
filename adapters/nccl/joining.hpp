// How the ranks of a communicator meet, and find out whether peerheap or NVIDIA's library is to serve it.
//
// An id names the machine that made it, and holds an id of NVIDIA's library. A rank on another machine sees that at
// once, and joins a trial communicator there. A rank on the id's machine cannot tell a late rank from a distant one. So
// it waits for both: for all ranks to come to this machine, and after a second also for the trial. If all are here, the
// last never joins the trial (see `peerheap_comm_from_name`), which is then aborted. So exactly one of the two waits
// can end, and it is the same on all ranks, however late they are.
//
// The trial must be non-blocking, or it could not be aborted. The communicator proper is split from it, with the
// program's own configuration.
#pragma once

#include <bit>
#include <optional>
#include <vector>

#include "comm.hpp"

namespace peerheap_nccl {

/// What our ncclUniqueId holds. Its mark lies where NVIDIA's has an address, so their library refuses it at once.
struct OwnId {
  static constexpr std::array<char, 15> expected_mark{"peerheap id v1"};

  /// Nothing for an id of NVIDIA's library.
  static std::optional<OwnId> from(const UniqueId& id);

  [[nodiscard]] UniqueId packed() const { return std::bit_cast<UniqueId>(*this); }

  std::array<char, 15> mark = expected_mark;
  bool has_real = false;
  std::uint64_t machine = 0;
  std::uint64_t name = 0;
  std::array<char, 96> real{};  // the start of that id, whose rest is zeros
};

/// Ours if it can be, and else NVIDIA's.
UniqueId make_id();

/// A ncclConfig_t of any release, kept for a call that runs later.
class KeptConfig {
 public:
  explicit KeptConfig(const Config* config);
  [[nodiscard]] Config* get() { return words_.data(); }

 private:
  std::vector<Config> words_;
  std::shared_ptr<std::string> network_;
};

/// These end with `comm` served or passed on, or else throw.
void join(Comm& comm, const std::vector<UniqueId>& ids, int rank, int size, KeptConfig config);
void join_on_this_machine(Comm& comm, std::uint64_t name, int rank, int size);

std::uint64_t random_name();

/// The name of a communicator that comes of another.
std::uint64_t derived_name(std::uint64_t parent, const std::string& how);

}  // namespace peerheap_nccl
