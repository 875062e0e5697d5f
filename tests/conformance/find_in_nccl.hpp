#pragma once

#include <dlfcn.h>

#include "base/os/process.hpp"

namespace peerheap::test {

template <class Function>
Function* find_in_nccl(const char* name) {
  return reinterpret_cast<Function*>(
      dlsym(dlopen(os::env("PEERHEAP_NCCL_LIBRARY").value_or("libnccl.so.2").c_str(), RTLD_NOW), name));
}

}  // namespace peerheap::test
