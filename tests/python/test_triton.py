"""peerheap.triton. On the CPU the kernels run in Triton's interpreter."""

import ctypes
import re
import sys
from pathlib import Path

import pytest
import torch

import peerheap
from arrays import full, symmetric
from programs import run
from ranks import gather, hear_of

BLOCK = 1024


def quiet(error):
    pass


class Link:
    """The kernels of kernels.py, with the arguments that never change."""

    def __init__(self, comm, dtype=torch.float32):
        import peerheap.triton
        import triton_kernels

        self.kernels = triton_kernels
        self.inbox = symmetric(comm, BLOCK, dtype)
        self.view = peerheap.triton.device_view(comm)
        self.offsets = peerheap.triton.peer_offsets(comm, self.inbox)
        self.outcome = full(comm, (BLOCK,), -1, torch.int32)

    def agreed(self):
        """What all of the program's threads were told."""
        return bool(self.outcome.unique().item())

    def send(self, source, peer, channel):
        self.kernels.send[(1,)](self.view, source, self.inbox, self.offsets, peer, channel, self.outcome, BLOCK)
        return self.agreed()

    def receive(self, peer, channel):
        target = torch.zeros_like(self.inbox, device=self.outcome.device)
        self.kernels.receive[(1,)](self.view, target, self.inbox, peer, channel, self.outcome, BLOCK)
        return target.unique().item() if self.agreed() else None


@pytest.mark.parametrize("dtype", [torch.int8, torch.float64])
def test_signals_pass_between_kernels_and_streams(ranks, dtype):
    def work(comm):
        link = Link(comm, dtype)
        to, sender = (comm.rank + 1) % 3, (comm.rank - 1) % 3
        for step, (kernel_sends, kernel_waits) in enumerate([(True, True), (True, False), (False, True)]):
            source = full(comm, (BLOCK,), 10 * step + comm.rank, dtype)
            comm.barrier()
            assert link.send(source, to, 255) if kernel_sends else not comm.put_signal(link.inbox, source, to, 255)
            if not kernel_waits:
                comm.wait_signal(sender, 255)
            got = link.receive(sender, 255) if kernel_waits else link.inbox.unique().item()
            assert got == 10 * step + sender

    ranks(3, work)


def test_data_comes_before_its_signal(ranks):
    def work(comm):
        link = Link(comm, torch.int32)
        rounds = 20 if comm.device == "cpu" else 2000
        link.kernels.ping_pong[(1,)](link.view, link.inbox, link.offsets, comm.rank, rounds, link.outcome, BLOCK)
        comm.synchronize()
        return link.outcome.sum().item()

    assert ranks(2, work) == [0, 0]


def test_a_wait_ends_at_the_deadline_with_an_error_that_names_it(ranks):
    def work(comm):
        link = Link(comm)
        if comm.rank == 0:
            comm.signal(0, 7)
            link.receive(0, 7)
            assert link.receive(1, 7) is None
            with pytest.raises(peerheap.Timeout, match=re.escape("for rank 1 in wait_signal(channel 7), number 1")):
                comm.synchronize()
            assert not link.send(link.inbox, 1, 0)
        else:
            hear_of(peerheap.Timeout, comm)
        gather()

    ranks(2, lambda comm: Link(comm) and None)  # imports Triton, which a short deadline cannot cover
    ranks(2, work, timeout=2, on_error=quiet)


def test_the_status_command_sees_a_wait(ranks):
    def work(comm):
        link = Link(comm)
        if comm.rank == 0:
            return link.receive(1, 5) is not None
        wanted = "waits for rank 1 in wait_signal(channel 5), number 1"
        seen = any(wanted in run(sys.executable, "-m", "peerheap", "status")[1] for _ in range(50))
        comm.signal(0, 5)
        return seen

    assert ranks(2, work, timeout=120) == [True, True]


@pytest.mark.parametrize("bits", [32, 64])
def test_waits_for_a_word_that_a_peers_stream_writes(ranks, bits):
    def work(comm):
        link = Link(comm)
        word = symmetric(comm, 1, getattr(torch, f"uint{bits}"))
        write = getattr(comm, f"stream_write_value{bits}")

        def arrives(value):
            link.kernels.await_word[(1,)](link.view, word, value, link.outcome, BLOCK)
            return link.agreed()

        write(word, 0, 2**bits - 2)
        assert arrives(-3)
        gather()
        if comm.rank == 1:
            write(comm.peer(word, 0), 0, 4)
            hear_of(peerheap.Timeout, comm)
        else:
            assert arrives(3)  # across wraparound
            assert not arrives(5)
            with pytest.raises(peerheap.Timeout, match=re.escape("after 3 s in wait_value(until at least 5)")):
                comm.synchronize()
        gather()

    ranks(2, lambda comm: Link(comm) and None)
    ranks(2, work, timeout=3, on_error=quiet)


def test_each_program_refuses_a_word_once_its_copy_says_that_a_peer_has_failed(cpu_ranks):
    """A peer sets the copies before its abort arrives. Here every third is set, and no abort follows."""

    def work(comm):
        link, layout = Link(comm), peerheap._core.kernel_constants()
        handle, _ = comm._core.kernel_handle()
        count, stride = layout["failed_peer_copies"], layout["failed_peer_stride"]
        address = handle["first"] + comm.rank * handle["stride"] + 8 * layout["failed_peers"]
        copies = torch.frombuffer((ctypes.c_int64 * (count * stride)).from_address(address), dtype=torch.int64)
        word, outcomes = torch.ones(1, dtype=torch.int64), torch.empty(count + 4, dtype=torch.int32)
        copies[:: 3 * stride] = comm.rank
        link.kernels.await_word[(len(outcomes),)](link.view, word, 1, outcomes, 1)
        copies.zero_()
        assert outcomes.tolist() == [comm.rank == 0 or program % count % 3 != 0 for program in range(len(outcomes))]

    cpu_ranks(2, work, memory="host")


def test_a_rank_that_left_ends_only_the_wait_that_it_did_not_answer(ranks):
    def work(comm):
        link = Link(comm)
        if comm.rank == 1:
            link.send(full(comm, (BLOCK,), 5), 0, 0)
            comm.close()
        gather()
        if comm.rank == 0:
            assert (link.receive(1, 0), link.receive(1, 0)) == (5, None)
            with pytest.raises(peerheap.PeerLost, match=r"rank 1 left .* number 2"):
                comm.synchronize()

    ranks(2, work, timeout=1000, on_error=quiet)


@pytest.mark.parametrize(("peer", "channel", "phrase"), [(1, 0, "peer 1"), (-3, 0, "peer -3"), (0, 256, "channel 256")])
def test_a_bad_argument_fails_the_communicator(ranks, peer, channel, phrase):
    def work(comm):
        assert Link(comm).receive(peer, channel) is None
        with pytest.raises(peerheap.InvalidArgument, match=f"called wait_signal with {phrase}"):
            comm.synchronize()

    ranks(1, work, on_error=quiet)


def test_a_kernel_that_outlives_its_communicator_finds_it_failed(ranks):
    def work(comm):
        link = Link(comm)
        comm.close()
        link.kernels.only_signal[(1,)](link.view, 0, 300, link.outcome)
        assert link.outcome[0] <= 256
        assert link.receive(0, 0) is None

    ranks(1, work, timeout=1000)


def test_on_a_gpu_every_access_has_system_scope_and_no_atomic_is_remote():
    program = """if True:
        import triton, triton_kernels
        from triton.backends.compiler import GPUTarget
        signature = {"comm": "*i64", "inbox": "*i32", "offsets": "*i64", "rank": "i32", "rounds": "constexpr"}
        signature |= {"wrong": "*i32", "block": "constexpr"}
        aligned = {(number,): [["tt.divisibility", 16]] for number in (0, 1, 2, 5)}
        source = triton.compiler.ASTSource(triton_kernels.ping_pong, signature, {"rounds": 100, "block": 1024}, aligned)
        for capability in (80, 90, 100):
            print(triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm["ptx"])
    """
    status, ptx = run("env", "-u", "TRITON_INTERPRET", sys.executable, "-c", program, cwd=Path(__file__).parent)
    assert status == 0, ptx
    ordered = set(re.findall(r"\b(?:ld|st|atom|red)\.(?:relaxed|acquire|release|acq_rel|volatile)\S*", ptx))
    assert ordered == {
        "ld.relaxed.sys.global.b64",
        "ld.acquire.sys.global.b64",
        "st.relaxed.sys.global.b64",
        "st.release.sys.global.b64",
        "atom.relaxed.sys.global.exch.b64",  # on the rank's own memory, to report a fault or to take a turn
    }
    assert "st.global.v4.b32" in ptx  # a peer's pointer keeps its alignment
