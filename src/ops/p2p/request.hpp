#pragma once

#include "exec/task_sequence.hpp"
#include "ops/p2p/posted_batch.hpp"
#include "runtime/context.hpp"

namespace peerheap::detail {

class RequestState {
 public:
  /// What the caller can ask of a message.
  struct Message {
    std::size_t elements;
    int source;
    std::size_t element_bytes;
    std::size_t record;  // in the batch, for what only the sender decides
    bool up_to;
  };

  Context::ContextRef context;
  std::shared_ptr<exec::Completion> end;
  std::shared_ptr<ops::PostedBatch> posted_batch{};  // the part within the machine
  std::vector<Message> messages{};
};

}  // namespace peerheap::detail
