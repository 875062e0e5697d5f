// What the C API's handles hold.
#pragma once

#include <vector>

#include "peerheap/communicator.hpp"
#include "peerheap/experts.hpp"
#include "peerheap/halo.hpp"
#include "peerheap/peerheap.h"
#include "peerheap/request.hpp"

struct peerheap_comm {
  peerheap::Communicator communicator;
};

struct peerheap_thread_ranks {
  peerheap::ThreadRanks ranks;
};

struct peerheap_buffer {
  peerheap::Buffer<std::byte> bytes;
};

struct peerheap_request {
  peerheap::Request request;
};

struct peerheap_experts {
  peerheap::Experts plan;
  peerheap::ExpertOptions options;
};

struct peerheap_halo {
  peerheap::Halo plan;
  std::vector<peerheap::ArrayRef> arrays;  // those of the last call, which keep the layouts' dtypes
};
