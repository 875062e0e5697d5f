// Tensors of any strides, as the plain arrays that a transport moves. Their elements travel in row-major order.
#pragma once

#include <ATen/ATen.h>

#include <vector>

namespace peerheap_torch {

using at::Tensor;
using Tensors = std::vector<Tensor>;

/// While one lives, operations on tensors leave no trace in autograd, ignore autocast, and may write to tensors of
/// inference mode.
class Untracked {
  at::AutoDispatchBelowADInplaceOrView without_autograd_;
  c10::impl::ExcludeDispatchKeyGuard without_autocast_{c10::autocast_dispatch_keyset};
};

inline bool is_plain(const Tensor& x) { return x.is_contiguous() && !x.is_conj() && !x.is_neg(); }

/// A tensor to receive the new values of `x`, for `store`: `x` itself if it is plain.
inline Tensor destination_for(const Tensor& x) { return is_plain(x) ? x : at::empty(x.sizes(), x.options()); }

/// `x`, or a plain copy.
inline Tensor plain(const Tensor& x) { return is_plain(x) ? x : destination_for(x).copy_(x); }

/// `values` is plain, and may have another shape.
inline void store(const Tensor& x, const Tensor& values) {
  if (!values.is_same(x)) x.copy_(values.view(x.sizes()));
}

// These take plain tensors.

inline Tensor flat(const Tensor& x) { return x.as_strided({x.numel()}, {1}); }
inline Tensor bytes_of(const Tensor& x) { return flat(x).view(at::kByte); }
inline std::uintptr_t address_of(const Tensor& x) { return reinterpret_cast<std::uintptr_t>(x.const_data_ptr()); }

inline bool overlap(const Tensor& a, const Tensor& b) {
  return address_of(a) < address_of(b) + b.nbytes() && address_of(b) < address_of(a) + a.nbytes();
}

}  // namespace peerheap_torch
