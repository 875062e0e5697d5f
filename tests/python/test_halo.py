import itertools
import math
import re

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import peerheap
import peerheap.torch as pt
from arrays import full, native, symmetric


@st.composite
def problems(draw):
    """Each axis as its ranks' interior lengths, its width and its boundary."""
    axes, places = [], draw(st.sampled_from([1, 2, 3, 4]))
    for left in reversed(range(draw(st.integers(1, 5)))):
        ranks = draw(st.sampled_from([n for n in range(1, 5) if places % n == 0])) if left else places
        places //= ranks
        width = draw(st.integers(0, 2))
        lengths = draw(st.lists(st.integers(max(width, 1), 4), min_size=ranks, max_size=ranks))
        axes.append((lengths, width, draw(st.sampled_from(["keep", "zero", "periodic"]))))
    assume(any(width for _, width, _ in axes))
    return draw(st.permutations(axes))


class Model:
    """Every cell of every rank's padded field, as the number of the cell of the whole array that it should hold."""

    KEPT, ZERO = -1, -2

    def __init__(self, axes, corners):
        self.grid = [len(lengths) for lengths, _, _ in axes]
        self.options = {
            "grid": self.grid,
            "width": [width for _, width, _ in axes],
            "periodic": [boundary == "periodic" for _, _, boundary in axes],
            "boundary": ["zero" if boundary == "zero" else "keep" for _, _, boundary in axes],
            "corners": corners,
        }
        shape = [sum(lengths) for lengths, _, _ in axes]
        self.count = math.prod(shape)
        padded = np.arange(self.count).reshape(shape)
        for wanted, how in [
            ("periodic", {"mode": "wrap"}),
            ("zero", {"constant_values": self.ZERO}),
            ("keep", {"constant_values": self.KEPT}),
        ]:
            padded = np.pad(padded, [(width * (boundary == wanted),) * 2 for _, width, boundary in axes], **how)

        self.cells, self.owned = [], []
        for place in itertools.product(*map(range, self.grid)):
            cut = tuple(
                slice(sum(lengths[:at]), sum(lengths[: at + 1]) + 2 * width)
                for at, (lengths, width, _) in zip(place, axes, strict=True)
            )
            cells = padded[cut].copy()
            indices = zip(np.indices(cells.shape), cells.shape, self.options["width"], strict=True)
            crossed = sum(((index < width) | (index >= length - width)).astype(int) for index, length, width in indices)
            if not corners:
                cells[crossed > 1] = self.KEPT
            self.cells.append(cells)
            self.owned.append(crossed == 0)

    def exchanged(self, fields, rank):
        whole = np.zeros(self.count, fields[0].dtype)
        for field, cells, owned in zip(fields, self.cells, self.owned, strict=True):
            whole[cells[owned]] = field[owned]
        cells = self.cells[rank]
        return np.select([cells == self.KEPT, cells == self.ZERO], [fields[rank], 0], whole[np.maximum(cells, 0)])

    def reversed(self, fields, rank):
        whole = np.zeros(self.count, fields[0].dtype)
        for field, cells in zip(fields, self.cells, strict=True):
            np.add.at(whole, cells[cells >= 0], field[cells >= 0])
        cells = self.cells[rank]
        return np.select([self.owned[rank], cells == self.KEPT], [whole[np.maximum(cells, 0)], fields[rank]], 0)


def strided(comm, values, dtype, random):
    """In any order of the axes, sometimes with gaps, and in any framework."""
    order, step = random.permutation(values.ndim), random.integers(1, 3)
    room = full(comm, (*(values.shape[axis] for axis in order), step), 0, dtype)
    tensor = room[..., 0].permute(np.argsort(order).tolist()).copy_(torch.tensor(values))
    return tensor, native(comm).from_dlpack(tensor) if dtype != torch.bfloat16 and random.integers(2) else tensor


@given(
    axes=problems(),
    corners=st.booleans(),
    dtypes=st.lists(st.sampled_from(["int8", "bfloat16", "float32", "int64", "complex128"]), min_size=1, max_size=3),
    algorithm=st.sampled_from(["automatic", "push", "one_shot"]),
    halves=st.booleans(),
    seed=st.integers(0, 2**32),
)
def test_equals_padding_the_whole_array(ranks, axes, corners, dtypes, algorithm, halves, seed):
    def work(comm):
        model = Model(axes, corners)
        shared, own = np.random.default_rng(seed), np.random.default_rng([seed, comm.rank])
        values = [[shared.integers(-100, 100, cells.shape) for cells in model.cells] for _ in dtypes]
        tensors, fields = zip(
            *(
                strided(comm, each[comm.rank], getattr(torch, name), own)
                for each, name in zip(values, dtypes, strict=True)
            ),
            strict=True,
        )

        def check(expected):
            comm.synchronize()
            for tensor, each in zip(tensors, values, strict=True):
                assert torch.equal(tensor.cpu(), torch.tensor(expected(each, comm.rank)).to(tensor.dtype))
                tensor.copy_(torch.tensor(each[comm.rank]))

        halo = comm.halo(fields, **model.options, algorithm=algorithm)
        for call in (halo.begin, halo.end) if halves else (halo.exchange,):
            call(fields)
        check(model.exchanged)
        if not {"int8", "complex128"} & set(dtypes):
            halo.reverse(fields)
            check(model.reversed)

    ranks(math.prod(len(lengths) for lengths, _, _ in axes), work, workspace_bytes=1 << 20)


def test_takes_a_buffer_and_leaves_the_outer_halos_by_default(ranks):
    def work(comm):
        buffer = comm.empty((3, 3), "float32")
        field = torch.from_dlpack(buffer).fill_(comm.rank)
        comm.halo(buffer, grid=(2, 2), width=(1, 1), periodic=(True, False)).exchange(buffer)
        return field.int().tolist()

    assert ranks(4, work)[1] == [[1, 3, 1], [0, 1, 1], [1, 3, 1]]


def test_planning_fails_on_all_ranks_and_names_the_axis(cpu_ranks):
    def work(comm):
        good = {"field": torch.zeros(6, 8), "grid": (2, 1), "width": (2, 0)}
        for odd, kind, phrase in [
            (
                {"field": torch.zeros(6, 9)},
                peerheap.Mismatch,
                "ranks 0 and 1 are neighbours along axis 0, and their faces differ on axis 1",
            ),
            ({"field": torch.zeros(5, 8)}, ValueError, "failed on rank 1: on axis 0 the halo is 2 wide"),
            ({"grid": (2, 2)}, ValueError, "the grid (2, 2) has places for 4 ranks, and the communicator has 2"),
            ({"width": (2, -1)}, ValueError, "failed on rank 1: width is out of range"),
            ({"width": (2,)}, ValueError, "failed on rank 1: width has 1 entries, and grid has 2"),
            ({"field": np.zeros((6, 8))[::-1]}, ValueError, "field has strides (-8, 1), which run backwards"),
            ({"field": torch.zeros(8).expand(6, 8)}, ValueError, "may overlap"),
            ({"field": [good["field"]] * 17}, ValueError, "1 to 16 fields"),
            ({"periodic": True}, peerheap.Mismatch, "boundary periodic"),
            ({"periodic": "no"}, ValueError, "periodic has 'no', and takes False or True"),
            ({"boundary": ("zero", "wrap")}, ValueError, "boundary has 'wrap'"),
            ({"algorithm": "two_shot"}, ValueError, "it has no algorithm two_shot"),
        ]:
            with pytest.raises(kind, match=re.escape(phrase)):
                comm.halo(**(good | odd if comm.rank else good))
        with pytest.raises(TypeError, match="grid must be a sequence"):
            comm.halo(good["field"], 2, 1)
        comm.halo(**good).exchange(good["field"])

    cpu_ranks(2, work)


def test_a_field_that_does_not_fit_is_refused_before_anything_is_written():
    comm = peerheap.init("cpu")
    u, v = torch.ones(4, 6), torch.ones(4, 6, dtype=torch.uint8)
    halo = comm.halo([u, v], (1, 1), (1, 1), boundary="zero")
    frozen = v.numpy().view()
    frozen.flags.writeable = False
    for call, fields, phrase in [
        (halo.exchange, u, "halo.exchange: the plan has 2 fields, and the call 1"),
        (halo.exchange, [u, v[:3]], "field 1 has shape (3, 6), and its plan has (4, 6)"),
        (halo.exchange, [u, v.view(torch.int8)], "field 1 has dtype int8, and its plan has uint8"),
        (halo.begin, [u, v.view(6, 4).T], "halo.begin: field 1 has strides (1, 4), and its plan has (6, 1)"),
        (halo.exchange, [u, frozen], "field 1 is read-only"),
        (halo.reverse, [u, v], "field 1 has dtype uint8, and must have float16"),
        (halo.end, [u, v], "has not begun"),
        (halo.exchange, [u.clone().requires_grad_(), v], "use peerheap.torch.halo_exchange"),
        (lambda field: pt.halo_exchange(halo, field), u[1:], "field has shape (3, 6), and its plan has (4, 6)"),
        (lambda fields: (comm.close(), halo.exchange(fields)), [u, v], "the communicator is closed"),
    ]:
        with pytest.raises(peerheap.InvalidArgument, match=re.escape(phrase)):
            call(fields)
        assert (u.min(), v.min()) == (1, 1)


@pytest.mark.parametrize("compiled", [False, True])
def test_its_gradient_is_that_of_the_padded_whole(ranks, compiled):
    def work(comm):
        torch.manual_seed(0)
        whole = torch.randn(6, 8, dtype=torch.float64).to(comm.device).requires_grad_()
        weights = torch.randn(4, 5, 6, dtype=torch.float64).to(comm.device)
        padded = torch.nn.functional.pad(torch.cat([whole[-1:], whole, whole[:1]]), (1, 1))
        parts = [padded[3 * row : 3 * row + 5, 4 * column : 4 * column + 6] for row in (0, 1) for column in (0, 1)]
        (torch.stack(parts).square() * weights).sum().backward()

        row, column = divmod(comm.rank, 2)
        own = (slice(3 * row, 3 * row + 3), slice(4 * column, 4 * column + 4))
        x = whole.detach()[own].requires_grad_()
        halo = comm.halo(
            symmetric(comm, (6, 5), torch.float64).T, (2, 2), (1, 1), (True, False), boundary="zero", corners=True
        )

        def part(x):
            return pt.halo_exchange(halo, torch.nn.functional.pad(x, (1, 1, 1, 1), value=7))

        torch._dynamo.reset()
        y = torch.compile(part, fullgraph=True, backend="aot_eager")(x) if compiled else part(x)
        (y.square() * weights[comm.rank]).sum().backward()
        torch.testing.assert_close((y, x.grad), (parts[comm.rank], whole.grad[own]))
        torch.testing.assert_close(torch.func.jvp(part, (x,), (2 * x,))[1], 2 * y)

    ranks(4, work, timeout=200)


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", ["push", "one_shot"])
def test_replays_in_a_cuda_graph_with_the_interior_between_its_halves(gpu_ranks, algorithm):
    def work(comm):
        field = full(comm, (5, 1000), comm.rank)
        halo = comm.halo(field, (3, 1), (1, 0), True, algorithm=algorithm)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            halo.begin(field)
            field[1:4] = -1
            halo.end(field)
            field[1:4] = field[0] + 3
        for _ in range(10):
            graph.replay()
        return field[1:4].unique().tolist()

    assert gpu_ranks(3, work) == [[32], [30], [31]]
