import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import peerheap
from arrays import full
from peerheap import pipeline
from peerheap.pipeline import _timetable
from programs import run
from ranks import Ranks, gather

SHAPE = (2, 3)


def value_of(result):
    result = result.get() if isinstance(result, pipeline.FutureTensor) else result
    if result is None:
        return None
    assert result.shape == SHAPE and result.requires_grad and result.is_leaf
    return result.unique().item()


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize(
    "keywords",
    [{}, {"async_comm": True}, {"sync_batch_comm": True, "dtype": torch.bfloat16, "batch_p2p_comm": False}],
    ids=str,
)
def test_the_nine_exchanges(ranks, size, keywords):
    def work(comm):
        stage, rank = pipeline.Stage(comm), comm.rank
        dtype = keywords.get("dtype", torch.float32)
        output = full(comm, SHAPE[::-1], 10 + rank, dtype).requires_grad_().T
        gradient = full(comm, SHAPE, 20 + rank, dtype)
        before, after = 10 + (rank - 1) % size, 20 + (rank + 1) % size
        from_before, from_after = (before if rank else None), (after if rank < size - 1 else None)

        assert value_of(stage.recv_forward(SHAPE, **keywords)) == from_before
        stage.send_forward(output, tensor_shape=SHAPE, **keywords)
        assert value_of(stage.recv_backward(SHAPE, **keywords)) == from_after
        stage.send_backward(gradient, SHAPE, **keywords)
        assert value_of(stage.send_backward_recv_forward(gradient, SHAPE, **keywords)) == from_before
        assert value_of(stage.send_forward_recv_backward(output, SHAPE, **keywords)) == from_after
        assert value_of(stage.send_forward_recv_forward(output, True, SHAPE, **keywords)) == before
        assert value_of(stage.send_backward_recv_backward(gradient, True, SHAPE, **keywords)) == after
        both = stage.send_forward_backward_recv_forward_backward(output, gradient, True, True, SHAPE, **keywords)
        assert [value_of(x) for x in both] == [before, after]

        assert stage.send_forward_recv_forward(None, False, SHAPE, **keywords) is None
        x, requests = stage.send_forward_recv_forward(output, True, SHAPE, overlap_p2p_comm=True, **keywords)
        for request in requests:
            request.wait()
        assert value_of(x) == before
        comm.synchronize()

    ranks(size, work)


def test_two_stages_post_their_activation_and_gradient_in_opposite_orders(ranks):
    def work(comm):
        stage = pipeline.Stage(comm)
        forward = lambda: stage.send_forward_recv_forward(full(comm, SHAPE, 1.0), False, SHAPE)  # noqa: E731
        backward = lambda: stage.send_backward_recv_backward(full(comm, SHAPE, 2.0), False, SHAPE)  # noqa: E731
        for post in (forward, backward) if comm.rank else (backward, forward):
            post()
        both = stage.send_forward_backward_recv_forward_backward(None, None, True, True, SHAPE)
        assert [value_of(x) for x in both] == [1, 2]

    ranks(2, work)


@pytest.mark.parametrize("in_turn", [False, True])
@given(stages=st.integers(1, 8), chunks=st.integers(1, 4), count=st.integers(1, 12), forward_only=st.booleans())
def test_a_timetable_finishes_even_if_every_send_waits_for_its_receive(in_turn, stages, chunks, count, forward_only):
    microbatches = count if chunks == 1 else stages * (1 + count % 3)
    programs = []
    for stage, slots in enumerate(_timetable.timetable(stages, chunks, microbatches, forward_only)):
        batches, unsent, received, live = [], set(), set(), []
        for slot in slots:
            work = slot.work
            for sends, arrivals in slot.in_turn(bool(unsent)) if in_turn else [(True, slot.arrivals)]:
                origins = [_timetable.source(stage, each, stages, chunks) for each in arrivals]
                assert not in_turn or len({peer for peer, _ in origins}) == len(origins)
                batches.append((unsent if sends else set()) | {("recv", *origin) for origin in origins})
                received |= set(arrivals)
            assert work in received or _timetable.source(stage, work, stages, chunks) is None
            has_reader = _timetable.source(stage, work._replace(forward=not work.forward), stages, chunks)
            unsent = {("send", stage, work)} if has_reader else set()
            live.append((live[-1] if live else 0) + (1 if work.forward else -1))
        assert len({slot.work for slot in slots}) == microbatches * chunks * (1 if forward_only else 2)
        assert forward_only or chunks > 1 or max(live) <= stages - stage
        programs.append([batch for batch in [*batches, unsent] if batch])
        for forward in (True, False):  # one tag has no way to tell them apart but their order
            origins = [
                _timetable.source(stage, x, stages, chunks) for slot in slots for x in slot[0] if x.forward == forward
            ]
            if origins:
                theirs = _timetable.order(origins[0][0], stages, chunks, microbatches, forward_only)
                assert origins == sorted(origins, key=lambda origin: theirs.index(origin[1]))

    while any(programs):
        posted = set().union(*(program[0] for program in programs if program))
        matched = {it for it in posted if ("send", *it[1:]) in posted and ("recv", *it[1:]) in posted}
        assert matched, "deadlock"
        for program in filter(None, programs):
            program[0] -= matched
            if not program[0]:
                program.pop(0)


def train(comm, chunks, microbatches, rows, **options):
    """Checks the losses and the gradients against the same layers in a row."""
    torch.manual_seed(0)
    depth = comm.size * chunks
    weights = [(torch.rand(16) + 0.5).to(comm.device).requires_grad_() for _ in range(depth)]
    data = torch.randn(microbatches, rows, 16).to(comm.device)

    def layer(index):
        def forward(x, microbatch):
            y = torch.tanh((data[microbatch] if x is None else x) * weights[index])
            return y.square().mean() if index == depth - 1 else y

        return forward

    expected = []
    for microbatch in range(microbatches):
        x = None
        for index in range(depth):
            x = layer(index)(x, microbatch)
        x.backward()
        expected.append(x.item())
    own = range(comm.rank, depth, comm.size)
    gradients = [None if options.get("forward_only") else weights[index].grad.tolist() for index in own]
    for weight in weights:
        weight.grad = None

    stage, layers = pipeline.Stage(comm), [layer(index) for index in own]
    schedule = pipeline.one_f_one_b if chunks == 1 else pipeline.interleaved
    losses = schedule(stage, layers[0] if chunks == 1 else layers, microbatches, (rows, 16), **options)
    comm.synchronize()
    assert [loss.item() for loss in losses] == (expected if stage.is_last else [])
    assert [None if weights[index].grad is None else weights[index].grad.tolist() for index in own] == gradients


CASES = [(1, 1, 2), (1, 2, 2), (2, 1, 5), (2, 2, 4), (2, 3, 2), (3, 2, 6), (4, 1, 2), (4, 1, 7), (4, 2, 8)]


@pytest.mark.parametrize(("size", "chunks", "microbatches"), CASES)
def test_a_schedule_gives_the_bits_of_one_rank(ranks, size, chunks, microbatches):
    def work(comm):
        train(comm, chunks, microbatches, 5000)
        train(comm, chunks, microbatches, 3, sync_batch_comm=True)
        train(comm, chunks, microbatches, 3, forward_only=True)

    ranks(size, work)


def test_without_a_backward_pass_a_stage_may_reuse_its_output(ranks):
    def work(comm):
        out = full(comm, (1 << 20,), 0.0)
        forward = (lambda x, _: x.aminmax().max) if comm.rank else (lambda _, microbatch: out.fill_(microbatch))
        with torch.no_grad():
            results = pipeline.one_f_one_b(pipeline.Stage(comm), forward, 4, out.shape, forward_only=True)
        assert [result.item() for result in results] == ([0, 1, 2, 3] if comm.rank else [])

    ranks(2, work)


@pytest.mark.gpu
def test_batches_and_schedules_work_with_one_work_queue():
    def work(comm):
        out, into = (full(comm, (2, 8 << 20), value) for value in (comm.rank + 1.0, 0.0))
        peers = [(comm.rank + step) % comm.size for step in (1, -1)]
        sends = [peerheap.Send(out[tag], peers[tag], tag) for tag in range(2)]
        comm.batch([*sends, *(peerheap.Recv(into[tag], peers[1 - tag], tag) for tag in range(2))]).wait()
        assert [row.unique().item() - 1 for row in into] == peers[::-1]
        for chunks in (1, 2):
            train(comm, chunks, 2 * comm.size, 5000)

    ranks = Ranks("cuda", CUDA_DEVICE_MAX_CONNECTIONS="1")
    try:
        for size in (3, 2):
            ranks(size, work, timeout=20)
    finally:
        ranks.close()


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}])
def test_large_sends_pass_beside_matmuls(settings):
    def work(comm):
        a, x = full(comm, (4096, 4096), 1.0), full(comm, (16 << 20,), 7.0 * (comm.rank == 0))
        for engine in (False, True):
            request = (comm.irecv if comm.rank else comm.isend)(x, 1 - comm.rank, copy_engine=engine)
            products = [a @ a for _ in range(4)]
            request.wait()
        return x.unique().tolist(), products[-1].unique().tolist()

    ranks = Ranks("cuda", **settings)
    try:
        assert ranks(2, work, timeout=20) == [([7], [4096])] * 2
    finally:
        ranks.close()


@pytest.mark.gpu
def test_a_whole_step_is_queued_while_its_stream_is_held(gpu_ranks):
    def work(world):
        comm = world.split(0 if world.rank < 2 else None)
        if comm is None:  # this rank opens the gates
            gather()
            gather()
            for peer in range(2):
                world.signal(peer)
            return world.synchronize()
        stage, weight = pipeline.Stage(comm), full(comm, (100_000,), 2.0).requires_grad_()

        def forward(x, microbatch):
            return (x * weight).sum() if stage.is_last else weight * (microbatch + 1)

        def step():
            weight.grad = None
            return pipeline.one_f_one_b(stage, forward, 2, weight.shape)

        for _ in range(2):  # loads the kernels and fills the allocator's cache, both of which may wait for the GPU
            step()
            torch.cuda.synchronize()
        passed = torch.cuda.Event()
        world.wait_signal(2)
        passed.record()
        losses = step()
        gather()
        assert not passed.query()
        gather()
        comm.synchronize()
        assert [loss.item() for loss in losses] == ([4e5, 8e5] if stage.is_last else [])
        assert weight.grad.eq(6).all()

    gpu_ranks(3, work, timeout=20)


def test_a_chunk_that_ignores_its_input_is_refused(ranks):
    def work(comm):
        weight = full(comm, SHAPE, 1.0).requires_grad_()
        with pytest.raises(ValueError, match="no gradient reached the input of chunk 1"):
            pipeline.interleaved(pipeline.Stage(comm), [lambda *_: weight * 2, lambda *_: weight.sum()], 1, SHAPE)

    ranks(1, work)


def test_bad_arguments_are_refused(ranks):
    def work(comm):
        stage, x = pipeline.Stage(comm), full(comm, SHAPE, 1.0)
        for kind, phrase, call in [
            (TypeError, "comm must be a Communicator", lambda: pipeline.Stage(None)),
            (ValueError, "tag is 2147483647", lambda: pipeline.Stage(comm, 2**31 - 1)),
            (TypeError, "no keyword 'asynch'", lambda: stage.recv_forward(SHAPE, asynch=True)),
            (ValueError, "needs its tensor_shape", lambda: stage.send_forward_recv_forward(x, True, None)),
            (TypeError, "a Tensor or None", lambda: stage.send_forward_recv_forward([1], False, SHAPE)),
            (ValueError, "at least 1", lambda: pipeline.one_f_one_b(stage, print, 0, SHAPE)),
            (ValueError, "no multiple of 2", lambda: pipeline.interleaved(stage, [print, print], 3, SHAPE)),
            (ValueError, "at least one chunk", lambda: pipeline.interleaved(stage, [], 2, SHAPE)),
        ]:
            with pytest.raises(kind, match=phrase):
                call()
        if stage.is_first:
            with pytest.raises(ValueError, match=r"chunk 0 gave \(3, 2\)"):
                pipeline.one_f_one_b(stage, lambda *_: x.T, 1, SHAPE)
        else:  # as far as the first stage gets
            comm._core.open_step(32766, 1, 1, False, None if comm.device == "cpu" else 0)

    ranks(2, work)


@pytest.mark.parametrize(
    ("memory", "stages", "chunks"), [("host", 4, 1), ("host", 2, 2), pytest.param("cuda", 4, 1, marks=pytest.mark.gpu)]
)
def test_the_gpt_example_has_the_losses_of_one_rank(memory, stages, chunks):
    example = (
        sys.executable,
        Path(__file__).parents[2] / "examples/pipeline_gpt.py",
        "--steps=3",
        f"--chunks={chunks}",
    )
    launcher = (sys.executable, "-m", "peerheap", "launch", "-n", str(stages), "--")
    status, output = run(*launcher, *example, env={**os.environ, "PEERHEAP_MEMORY": memory})
    assert (status, f"the losses of {stages} stages have the same bits" in output) == (0, True), output
    losses = [float(line.split()[1]) for line in output.splitlines() if line.startswith("   ") and line[3].isdigit()]
    assert len(losses) == 3 and losses[-1] < losses[0]
