#pragma once

#include "transport.hpp"

namespace peerheap_torch {

/// A ReduceOp on a dtype, in terms of what a transport can reduce.
class Reduction {
 public:
  /// Refuses a pair that has no meaning.
  Reduction(const char* operation, c10d::ReduceOp op, at::ScalarType dtype);

  /// `collective(in, out, op)` gets these plain tensors, or stand-ins of another type with as many elements. Only a
  /// complex element becomes two: see `values_per_element`.
  template <class Collective>
  void run(Transport& transport, const Tensor& in, const Tensor& out, const Collective& collective) const {
    if (is_native()) return collective(in, out, op_);
    const Tensor result = as_real(out);
    const Tensor wide = result.to(reduced_as_);
    collective(as_real(operand(transport, in)).to(reduced_as_), wide, op_);
    store(result, wide);
  }

  [[nodiscard]] std::int64_t values_per_element() const { return c10::isComplexType(dtype_) ? 2 : 1; }

 private:
  [[nodiscard]] bool is_bitwise() const;
  [[nodiscard]] bool is_native() const { return dtype_ == reduced_as_ && !is_bitwise() && !given_.supplement_; }
  static Tensor as_real(const Tensor& x) { return x.is_complex() ? at::view_as_real(x) : x; }

  /// What this rank contributes.
  [[nodiscard]] Tensor operand(Transport& transport, const Tensor& in) const;

  c10d::ReduceOp given_;
  at::ScalarType dtype_;
  at::ScalarType reduced_as_;
  peerheap_reduce_op op_ = PEERHEAP_SUM;
};

}  // namespace peerheap_torch
