// torch.distributed's collectives on a transport, for tensors of any strides and dtype, which may overlap. The back end
// has checked their sizes.
#pragma once

#include "reduction.hpp"

namespace peerheap_torch {

void all_reduce(Transport& transport, const Tensor& x, const Reduction& how);

/// Many small tensors of one dtype go as one call.
void all_reduce(Transport& transport, const Tensors& xs, const std::vector<Reduction>& how);

/// It waits for the stream, since the ranks must learn each other's sizes.
void all_reduce_sparse(Transport& transport, const Tensor& x);

void reduce(Transport& transport, const Tensor& x, const Reduction& how, int root);
void broadcast(Transport& transport, const Tensor& x, int root);

void all_gather(Transport& transport, const Tensor& out, const Tensor& x);
void all_gather(Transport& transport, const Tensors& outs, const Tensor& x);

void reduce_scatter(Transport& transport, const Tensor& out, const Tensor& x, const Reduction& how);
void reduce_scatter(Transport& transport, const Tensor& out, const Tensors& parts, const Reduction& how);

/// `outs`, or `parts`, is empty except on the root.
void gather(Transport& transport, const Tensors& outs, const Tensor& x, int root);
void gather(Transport& transport, const Tensor& out, const Tensor& x, int root);
void scatter(Transport& transport, const Tensor& out, const Tensors& parts, int root);

void all_to_all(Transport& transport, const Tensors& outs, const Tensors& parts);

/// The splits count rows, and are even if they are empty.
void all_to_all(Transport& transport, const Tensor& out, const Tensor& x, const std::vector<std::int64_t>& out_splits,
                const std::vector<std::int64_t>& splits);

}  // namespace peerheap_torch
