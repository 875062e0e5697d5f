#include "reduction.hpp"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <utility>

namespace peerheap_torch {
namespace {

using Kind = c10d::ReduceOp::RedOpType;

/// Sums and products of narrow integers wrap to the same bits in a wider one.
at::ScalarType type_to_reduce(at::ScalarType dtype) {
  if (c10::isComplexType(dtype)) return c10::toRealValueType(dtype);
  if (c10::isFloat8Type(dtype)) return at::kFloat;
  if (dtype == at::kUInt32) return at::kLong;
  return c10::isIntegralType(dtype, /*includeBool=*/true) && c10::elementSize(dtype) < 4 ? at::kInt : dtype;
}

}  // namespace

Reduction::Reduction(const char* operation, c10d::ReduceOp op, at::ScalarType dtype)
    : given_(std::move(op)), dtype_(dtype), reduced_as_(type_to_reduce(dtype)) {
  if (dtype_of(reduced_as_) == PEERHEAP_BYTE) refuse(operation, "it cannot reduce ", dtype);
  switch (given_.op_) {
    case Kind::SUM: break;
    case Kind::PREMUL_SUM:
      if (!given_.supplement_) refuse(operation, "PREMUL_SUM has no factor");
      break;
    case Kind::AVG: op_ = PEERHEAP_AVERAGE; break;
    case Kind::PRODUCT: op_ = PEERHEAP_PRODUCT; break;
    case Kind::MIN: op_ = PEERHEAP_MIN; break;
    case Kind::MAX:
    case Kind::BAND:  // For these all ranks contribute the result, and the collective only puts it in its place.
    case Kind::BOR:
    case Kind::BXOR: op_ = PEERHEAP_MAX; break;
    default: refuse(operation, "it has no ReduceOp ", static_cast<int>(given_.op_));
  }
  if (is_bitwise() && !c10::isIntegralType(dtype, /*includeBool=*/true))
    refuse(operation, "a bitwise ReduceOp takes integers or bool, not ", dtype);
  if (c10::isComplexType(dtype) && op_ != PEERHEAP_SUM && op_ != PEERHEAP_AVERAGE)
    refuse(operation, "complex numbers have only sums and averages");
  if (dtype == at::kBool && op_ == PEERHEAP_AVERAGE) refuse(operation, "it has no average of bool");
}

bool Reduction::is_bitwise() const {
  return given_.op_ == Kind::BAND || given_.op_ == Kind::BOR || given_.op_ == Kind::BXOR;
}

Tensor Reduction::operand(Transport& transport, const Tensor& in) const {
  if (given_.op_ == Kind::PREMUL_SUM) {
    const auto& factor = static_cast<const c10d::NCCLPreMulSumSupplement&>(*given_.supplement_);
    const Tensor x = c10::isFloat8Type(dtype_) ? flat(in).to(reduced_as_) : flat(in);
    const Tensor& tensor = factor.tensor_factor;
    if (tensor.defined() && tensor.is_cuda())
      tensor.record_stream(c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(tensor.device()));
    return (tensor.defined() ? x * tensor.reshape({}) : x * factor.double_factor).to(x.scalar_type());
  }
  if (!is_bitwise()) return in;
  const Tensor every = at::empty({transport.size, in.numel()}, in.options());
  transport.all_gather(in, every, {});
  const Tensor result = bytes_of(every[0]);
  for (int peer = 1; peer < transport.size; ++peer) {
    const Tensor other = bytes_of(every[peer]);
    if (given_.op_ == Kind::BAND) result.bitwise_and_(other);
    if (given_.op_ == Kind::BOR) result.bitwise_or_(other);
    if (given_.op_ == Kind::BXOR) result.bitwise_xor_(other);
  }
  return every[0];
}

}  // namespace peerheap_torch
