// `peerheap nccl`: runs a program with the drop-in libnccl.so.2 in place of NVIDIA's.
#pragma once

#include <string>
#include <vector>

namespace peerheap::tool {

/// Throws if it is not installed beside this program.
std::string drop_in_path();

/// The program takes this process's place. Returns a shell's exit status if it cannot be started.
int run_with_drop_in(std::vector<std::string> command);

}  // namespace peerheap::tool
