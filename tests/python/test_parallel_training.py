"""PyTorch's own ways to train in parallel, unchanged, on peerheap's back end and then on Gloo on the CPU."""

import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from ranks import gather


def model_on(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16), nn.Tanh(), nn.Linear(16, 7)).to(device)


def batch(seed, device):
    return torch.randn(8, 16, generator=torch.Generator().manual_seed(seed)).to(device)


def train(model, device, seed):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for step in range(3):
        optimizer.zero_grad()
        model(batch(10 * step + seed, device)).square().mean().backward()
        optimizer.step()
    return [x.full_tensor() if hasattr(x, "full_tensor") else x for x in model.parameters()]


def data_parallel(rank, device):
    model = model_on(device)
    model[0].bias.data += rank  # which the first broadcast undoes
    model.unused = nn.Parameter(torch.zeros(3, device=device))
    return train(
        nn.parallel.DistributedDataParallel(model, find_unused_parameters=True, bucket_cap_mb=1e-3), device, rank
    )


def compressed(rank, device):
    """The hook waits for collectives inside the callbacks of others."""
    from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook

    model = nn.parallel.DistributedDataParallel(model_on(device))
    model.register_comm_hook(PowerSGDState(None, 2, start_powerSGD_iter=2, min_compression_rate=1), powerSGD_hook)
    # Wherever there is a GPU, the hook synchronises its tensors' device as if it were one.
    with mock.patch("torch.cuda.is_available", lambda: device.type == "cuda"):
        return train(model, device, rank)


def fully_sharded(rank, device):
    from torch.distributed.fsdp import fully_shard

    model, mesh = model_on(device), dist.init_device_mesh(device.type, (dist.get_world_size(),))
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    return train(model, device, rank)


def checkpointed(rank, device):
    """A sharded model and its optimizer are saved, and loaded into a replicated one."""
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard

    def state_of(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
        model(batch(rank, device)).square().mean().backward()
        optimizer.step()
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def tensors_of(state):
        return [*state["model"].values(), *(each["momentum_buffer"] for each in state["optimizer"]["state"].values())]

    saved = state_of(fully_shard(model_on(device), mesh=dist.init_device_mesh(device.type, (dist.get_world_size(),))))
    loaded = state_of(model_on(device))
    with tempfile.TemporaryDirectory() as own:
        folder = gather(own)[0]
        checkpoint.save(saved, checkpoint_id=folder)
        checkpoint.load(loaded, checkpoint_id=folder)
        gather()
    assert_close(tensors_of(loaded), [x.full_tensor() for x in tensors_of(saved)], rtol=0, atol=0)
    return tensors_of(loaded)


def tensor_parallel_and_sharded(rank, device):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, distribute_tensor
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = dist.init_device_mesh(device.type, (2, 2), mesh_dim_names=("data", "tensor"))
    model = parallelize_module(model_on(device), mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["data"])
    turned = distribute_tensor(batch(rank, device), mesh["tensor"], [Shard(0)]).redistribute(placements=[Shard(1)])
    return [*train(model, device, rank // 2), turned.to_local()]


def pipelined(rank, device):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    part = model_on(device)[2 * rank : 2 * rank + 2]
    schedule = Schedule1F1B(PipelineStage(part, rank, 3, device), 4, loss_fn=nn.functional.mse_loss)
    losses = []
    schedule.step(*[batch(0, device)] * (rank == 0), target=batch(1, device)[:, :7], losses=losses)
    return [*(x.grad for x in part.parameters()), *losses]


def compiled(rank, device):
    import torch.distributed._functional_collectives as collectives

    @torch.compile(backend="aot_eager", fullgraph=True)
    def mix(x):
        whole = collectives.all_gather_tensor(x.sin(), 0, dist.group.WORLD)
        return collectives.reduce_scatter_tensor(whole * 2, "sum", 0, dist.group.WORLD) + collectives.all_reduce(
            x, "max", dist.group.WORLD
        )

    torch._dynamo.reset()
    return [mix(batch(rank, device))]


def with_a_hook_in_cpp(rank, device):
    model = nn.parallel.DistributedDataParallel(model_on(device))
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    return [x.round(decimals=2) for x in train(model, device, 0)]


def with_a_sparse_embedding(rank, device):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(nn.Embedding(20, 16, sparse=True), model_on("cpu")).to(device)
    )
    model(torch.tensor([rank, 5, 5, 9 + rank], device=device)).square().mean().backward()
    return [x.grad.to_dense() for x in model.parameters()]


def with_uneven_inputs(rank, device):
    model = nn.parallel.DistributedDataParallel(model_on(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with model.join():
        for step in range(2 + 2 * rank):
            optimizer.zero_grad()
            model(batch(step + rank, device)).square().mean().backward()
            optimizer.step()
    return list(model.parameters())


def compiled_with_buffers(rank, device):
    model = nn.parallel.DistributedDataParallel(model_on(device).insert(1, nn.BatchNorm1d(32, device=device)))
    torch._dynamo.reset()
    return [*train(torch.compile(model, backend="aot_eager"), device, rank), *model.buffers()]


def compiled_with_a_wait(rank, device):
    @torch.compile(backend="aot_eager")
    def mix(x):
        y = x.sin()
        dist.all_reduce(y, async_op=True).wait()
        return y * 2

    torch._dynamo.reset()
    return [mix(batch(rank, device))]


def tensor_parallel_output_moved_on(rank, device):
    """A row-parallel layer's output is an AsyncCollectiveTensor."""
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = dist.init_device_mesh(device.type, (2,))
    model = parallelize_module(model_on(device)[:3], mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    with torch.no_grad():
        first, second, third = (model(batch(seed, device)) for seed in range(3))
        parts, received = [torch.empty(8, 16, device=device) for _ in range(2)], torch.zeros(8, 16, device=device)
        dist.broadcast(first, 0)
        dist.all_gather(parts, second)
        dist.recv(received, 0) if rank else dist.send(third, 1)
    return [first + 0, *parts, received]


@pytest.mark.parametrize(
    ("size", "program"),
    [
        (3, data_parallel),
        (2, compressed),
        (3, fully_sharded),
        (3, checkpointed),
        (4, tensor_parallel_and_sharded),
        (3, pipelined),
        (2, compiled),
        (2, with_a_hook_in_cpp),
        (2, with_a_sparse_embedding),
        (2, with_uneven_inputs),
        (2, compiled_with_buffers),
        (2, compiled_with_a_wait),
        (2, tensor_parallel_output_moved_on),
    ],
)
def test_it_gives_gloos_results(in_group, size, program):
    def as_lists(rank, device):
        return [x.tolist() for x in program(rank, device)]

    ours = in_group(size, as_lists)
    theirs = in_group(size, lambda rank, _: as_lists(rank, torch.device("cpu")), backend="gloo")
    assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
