#pragma once

#include <functional>

#include "check/check.hpp"
#include "check/journal.hpp"
#include "ranks.hpp"

namespace peerheap::tool {

/// One rank's way through the checks. After each, the ranks tell each other how it went, so all take the same next
/// step.
class Checker {
 public:
  /// Collective. Throws if the ranks cannot meet at all.
  Checker(const CheckOptions& options, const Join& join);

  /// Collective. Returns the exit status.
  int run();

  std::unique_ptr<support::Processor> release_gpu() { return std::move(gpu_); }

 private:
  /// `part` gives what to say if it passes. Returns whether it did on all ranks.
  bool attempt(const std::string& check, const std::function<std::string()>& part, Outcome if_not = Outcome::failed);
  std::vector<std::string> gather_faults(const std::string& own);

  std::string obstacle_to(Memory memory);
  void check_memory(Memory memory);
  void describe(const Communicator& comm, const support::Processor& processor);
  std::string measure_links(Communicator& comm);
  std::string race(Communicator& comm, support::Processor& processor, bool with_nccl);
  void race_nccl(Memory memory);
  void check_loss(Memory memory);

  const CheckOptions& options_;
  const Join& join_;
  Communicator hosts_;
  std::unique_ptr<support::Processor> cpu_ = support::make_cpu_processor();
  std::unique_ptr<support::Processor> gpu_;
  std::optional<Memory> measured_;  // the first kind that works, which is the one that a program would get
  bool shares_gpu_ = false;
  bool lacks_links_ = false;
  Journal journal_;
};

}  // namespace peerheap::tool
