// The parts of DLPack's binary interface that nanobind does not declare.
#pragma once

#include <nanobind/ndarray.h>

#include <cstdint>

namespace peerheap::python::dlpack {

using Tensor = nanobind::dlpack::dltensor;
using DType = nanobind::dlpack::dtype;
using Code = nanobind::dlpack::dtype_code;

enum DeviceType : std::uint8_t { cpu = 1, cuda = 2, cuda_host = 3, cuda_managed = 13 };

struct Version {
  std::uint32_t major = 1;
  std::uint32_t minor = 1;
};

/// What producers from before version 1 give.
struct Managed {
  static constexpr const char* capsule = "dltensor";
  Tensor tensor;
  void* context = nullptr;
  void (*deleter)(Managed*) = nullptr;
};

struct ManagedVersioned {
  static constexpr const char* capsule = "dltensor_versioned";
  static constexpr std::uint64_t read_only = 1;
  static constexpr std::uint64_t copied = 2;
  Version version;
  void* context = nullptr;
  void (*deleter)(ManagedVersioned*) = nullptr;
  std::uint64_t flags = 0;
  Tensor tensor;
};

/// The start of the table that an array's type may offer as `__dlpack_c_exchange_api__`.
struct ExchangeApi {
  static constexpr const char* capsule = "dlpack_exchange_api";
  Version version;
  const ExchangeApi* older;
  void* allocate;
  int (*export_array)(void* array, ManagedVersioned** result);
};

}  // namespace peerheap::python::dlpack
