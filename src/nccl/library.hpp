// NCCL, found at run time.
#pragma once

#include <string>

#include "nccl/abi.hpp"

namespace peerheap::nccl {

/// Where a file is peerheap's own drop-in, the NCCL behind it is loaded instead, unless a benchmark wants the drop-in.
enum class DropIn : std::uint8_t { skipped, wanted };

/// A libnccl.so of any release. It is never unloaded.
class SharedObject {
 public:
  /// The file in PEERHEAP_NCCL_LIBRARY, or else libnccl.so.2, which is the one that the process has loaded if it has.
  static std::string default_file();

  /// Throws Error if the file cannot be loaded, is not NCCL, or is not the NCCL that the process has.
  explicit SharedObject(std::string file, DropIn drop_in = DropIn::skipped);

  [[nodiscard]] int version() const { return version_; }
  [[nodiscard]] bool has(const char* function) const;

  /// Throws Error if there is no such function.
  template <class Function>
  [[nodiscard]] Function find(const char* function) const {
    return reinterpret_cast<Function>(address_of(function));
  }

 private:
  [[nodiscard]] void* address_of(const char* function) const;

  std::string file_;
  void* handle_;
  int version_ = 0;
};

/// The calls that peerheap makes, of a release that is new enough.
struct Library {
  int version = 0;

  /// NCCL cannot serve ranks on the CPU. A stand-in for it can, and says so by having `ncclWorksOnHostMemory`.
  bool works_on_host_memory = false;

#define PEERHEAP_DECLARE(name, ...) int (*name)(__VA_ARGS__) = nullptr;  // NOLINT(bugprone-macro-parentheses)
  PEERHEAP_NCCL_CALLS(PEERHEAP_DECLARE)
  PEERHEAP_DECLARE(ncclGetLsaDevicePointer, ncclWindow_vidmem*, std::size_t, int, void**)  // null before 2.29
#undef PEERHEAP_DECLARE
  const char* (*ncclGetErrorString)(int) = nullptr;      // NOLINT(readability-identifier-naming)
  const char* (*ncclGetLastError)(ncclComm*) = nullptr;  // NOLINT(readability-identifier-naming)

  /// Throws Error as SharedObject does, or if the release is too old.
  static Library load(const std::string& file);

  /// With NCCL's own words on it, if it has any.
  [[nodiscard]] std::string describe(int result) const;

  /// Throws Error, starting with `what`.
  void check(int result, const char* what) const;

  /// Throws InvalidArgument unless this library takes the device API's structs as those headers have them.
  void check_headers(int header_version) const;
};

/// From the default file.
const Library& library();

/// Such as "2.28.9".
std::string version_text(int version);

}  // namespace peerheap::nccl
