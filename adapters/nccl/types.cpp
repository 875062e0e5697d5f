#include "types.hpp"

#include <cstring>

#include "entry.hpp"

namespace peerheap_nccl {
namespace {

// Both are in the order of NCCL's enumerators.
constexpr auto types = std::to_array<Type>({{PEERHEAP_INT8, 1},
                                            {PEERHEAP_UINT8, 1},
                                            {PEERHEAP_INT32, 4},
                                            {PEERHEAP_UINT32, 4},
                                            {PEERHEAP_INT64, 8},
                                            {PEERHEAP_UINT64, 8},
                                            {PEERHEAP_FLOAT16, 2},
                                            {PEERHEAP_FLOAT32, 4},
                                            {PEERHEAP_FLOAT64, 8},
                                            {PEERHEAP_BFLOAT16, 2},
                                            {PEERHEAP_FLOAT8_E4M3FN, 1},
                                            {PEERHEAP_FLOAT8_E5M2, 1}});
constexpr auto built_in =
    std::to_array<peerheap_reduce_op>({PEERHEAP_SUM, PEERHEAP_PRODUCT, PEERHEAP_MAX, PEERHEAP_MIN, PEERHEAP_AVERAGE});

constexpr int scalar_on_device = 0;
constexpr int scalar_on_host = 1;

int make_premultiplied_sum(Comm& comm, const char* scalar, int type, int residence) {
  if (residence != scalar_on_device && residence != scalar_on_host) refuse("residence is ", residence, ", not 0 or 1");
  const std::size_t bytes = Type::of(type).bytes;
  Reduction made{
      .multiplies = true, .type = type, .factor_on_device = residence == scalar_on_device ? scalar : nullptr};
  if (residence == scalar_on_host) std::memcpy(&made.factor, scalar, bytes);

  const std::scoped_lock lock(comm.mutex);
  if (void* block = nullptr; !comm.scratch) {
    check(peerheap_allocate_block(comm.gpu, scratch_bytes, &block));
    comm.scratch.reset(block);
  }
  auto op = static_cast<int>(built_in.size());
  while (!comm.reductions.emplace(op, made).second) ++op;
  return op;
}

}  // namespace

Type Type::of(int code) {
  if (code < 0 || code >= std::ssize(types)) refuse("datatype is ", code, ", which is no ncclDataType_t");
  return types[static_cast<std::size_t>(code)];
}

Reduction reduction_of(Comm& comm, int op, int type) {
  if (op >= 0 && op < std::ssize(built_in)) return {built_in[static_cast<std::size_t>(op)]};
  const std::scoped_lock lock(comm.mutex);
  const auto found = comm.reductions.find(op);
  if (found == comm.reductions.end()) refuse("op is ", op, ", which is no reduction of this communicator");
  if (found->second.type != type) refuse("op was made for datatype ", found->second.type, ", and the call has ", type);
  return found->second;
}

extern "C" {

Result ncclRedOpCreatePreMulSum(int* op, void* scalar, int type, int residence, Handle comm) {
  return entry<ncclRedOpCreatePreMulSum>(__func__, op, scalar, type, residence, comm).query([&](Comm& it) {
    int& result = need(op, "op");
    result = make_premultiplied_sum(it, &need(static_cast<const char*>(scalar), "scalar"), type, residence);
  });
}

Result ncclRedOpDestroy(int op, Handle comm) {
  return entry<ncclRedOpDestroy>(__func__, op, comm).query([&](Comm& it) {
    const std::scoped_lock lock(it.mutex);
    if (it.reductions.erase(op) == 0) refuse("op is ", op, ", which this communicator has not made");
  });
}
}

}  // namespace peerheap_nccl
