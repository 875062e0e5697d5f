#pragma once

#include <ostream>

namespace peerheap::tool {

/// Prints the GPUs, their links, and whether each kind of memory works, which it finds out by using it.
void print_info(std::ostream& out);

}  // namespace peerheap::tool
