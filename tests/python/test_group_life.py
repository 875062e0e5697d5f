"""How groups of the "peerheap" back end begin, divide and fail."""

import re
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

import peerheap
from programs import START, launch, lines_of, said
from ranks import gather

ROOT = Path(__file__).parents[2]


def test_subgroups_go_by_their_own_ranks_and_can_be_made_again(in_group):
    def work(rank, device):
        results = []
        for _ in range(2):
            group = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
            x = torch.tensor([10**rank], device=device)
            dist.all_reduce(x, group=group)
            y = torch.tensor([rank], device=device)
            dist.broadcast(y, 2 + rank % 2, group)
            results.append((x.item(), y.item()))
            dist.destroy_process_group(group)
        return results

    assert in_group(4, work) == [[(101, 2)] * 2, [(1010, 3)] * 2] * 2


def test_a_disagreement_and_a_late_rank_are_errors(in_group):
    def work(rank, device):
        with pytest.raises(RuntimeError, match=r"4 float32.*5 float32|5 float32.*4 float32"):
            dist.all_reduce(torch.ones(4 + rank, device=device), async_op=True).get_future().wait()
            dist.barrier()
        gather()
        brief = dist.new_group(timeout=timedelta(seconds=3 if device.type == "cuda" else 1))
        if rank == 0:
            with pytest.raises(peerheap.Timeout, match="waiting for rank 1") as caught:
                dist.barrier(brief)
            assert isinstance(caught.value, dist.DistBackendError) and caught.value.rank == 1
        gather()

    in_group(2, work)


def test_the_launcher_sets_pytorchs_variables():
    program = """
        dist.init_process_group("peerheap")
        x = torch.ones(1)
        dist.all_reduce(x)
        say("has", dist.get_rank(), os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"], x.item())
    """
    assert said(lines_of(2, START + program, RANK=7, MASTER_ADDR="left.over.invalid")) == [
        "has 0 0 2 2.0",
        "has 1 1 2 2.0",
    ]


def test_a_group_of_two_back_ends_gives_each_its_own_device(in_group):
    def work(rank, device):
        group = dist.group.WORLD
        assert [group._get_backend(torch.device(it)).name() for it in ("cpu", "cuda")] == ["gloo", "peerheap"]
        xs = torch.ones(2), torch.ones(2, device=device)
        with torch.autograd.profiler.profile() as profile:
            for x in xs:
                dist.all_reduce(x)
        assert [it.device for it in group._get_backend(torch.device("cuda")).members._made.values()] == [
            str(device)
        ] * x.is_cuda
        return [x.tolist() for x in xs], {it.name for it in profile.function_events if it.name.endswith(":all_reduce")}

    names = {"gloo:all_reduce", "peerheap:all_reduce"} if in_group.on_gpu else {"gloo:all_reduce"}
    assert in_group(2, work, backend="cpu:gloo,cuda:peerheap") == [([[2, 2]] * 2, names)] * 2


def test_cpu_tensors_cross_machines():
    program = """
        dist.init_process_group("peerheap", timeout=timedelta(seconds=60))
        x = torch.full((3, 2), rank + 1.0)
        dist.all_reduce(x[:, 0], dist.ReduceOp.AVG, async_op=True).wait()
        parts = [torch.empty(peer, dtype=torch.int16) for peer in range(3)]
        dist.all_gather(parts, torch.full((rank,), rank, dtype=torch.int16))
        shard, turned, names, y = torch.empty(2), torch.empty(3), [None] * 3, torch.tensor([rank])
        dist.reduce_scatter_tensor(shard, x.flatten())
        dist.all_to_all_single(turned, x[:, 1])
        dist.all_gather_object(names, "abc"[rank])
        dist.reduce(y, 0, dist.ReduceOp.MAX)
        dist.scatter(shard[1:], list(x[:, 1:] + 6) if rank == 1 else None, 1)
        if rank == 0:
            dist.isend(y, 2, tag=9).wait(timedelta(seconds=60))
        elif rank == 2:
            assert dist.recv(y.zero_(), tag=9) == 0
        dist.barrier()
        say("has", x[0].tolist(), torch.cat(parts).tolist(), shard.tolist(), turned.tolist(), "".join(names), y.item())
        dist.destroy_process_group()
    """
    same = "[1, 2, 2] [6.0, 8.0] [1.0, 2.0, 3.0] abc"
    expected = [f"has [2.0, {rank + 1.0}] {same} {y}" for rank, y in enumerate((2, 1, 2))]
    assert said(lines_of(3, START + program, "--machines=1,2", GLOO_SOCKET_IFNAME="lo")) == expected


def test_between_machines_messages_are_checked_and_finished_and_have_no_early_deadline():
    program = """
        dist.init_process_group("peerheap", timeout=timedelta(seconds=60))
        group, x = dist.new_group(), torch.full((1 << 20,), float(rank))
        standing = dist.irecv(torch.ones(1), 1 - rank, group, tag=5)
        dist.barrier(group)
        group.set_timeout(timedelta(seconds=0.2))
        assert not standing.is_completed()
        time.sleep(0.5)
        group.set_timeout(timedelta(seconds=60))
        dist.barrier(group)
        if rank == 1:
            dist.send(x[:3], 0)
            dist.isend(x, 0)
        else:
            threading.Timer(0.2, dist.distributed_c10d._abort_process_group, [group]).start()
            for call in (standing.wait, lambda: dist.recv(x[:4], 1)):
                try:
                    call()
                except peerheap.Error as error:
                    say("has", type(error).__name__)
            dist.recv(x, 1)
            say("has", x.unique().tolist())
    """
    lines = lines_of(2, START + program, "--machines=1,1", GLOO_SOCKET_IFNAME="lo")
    assert said(lines) == ["has Mismatch", "has PeerLost", "has [1.0]"]


def test_a_forked_child_may_destroy_its_copy_of_a_busy_group():
    program = """
        dist.init_process_group("peerheap")
        time.sleep(rank)
        work = dist.all_reduce(torch.ones(1), async_op=True)
        if os.fork() == 0:
            dist.destroy_process_group()
            os._exit(0)
        say("has", os.wait()[1], work.result()[0].item())
    """
    assert said(lines_of(2, START + program)) == ["has 0 2.0"] * 2


def test_a_split_has_its_own_ranks_and_timeout(in_group):
    def work(rank, device):
        if device.type == "cpu" and not hasattr(dist, "set_timeout"):  # such a release's split_group needs a GPU
            group = dist.group.WORLD.split_group([0, 2], timedelta(seconds=42))
        else:
            dist.group.WORLD.bound_device_id = device if device.type == "cuda" else None
            group = dist.split_group(split_ranks=[[0, 2]], timeout=timedelta(seconds=42))
        if rank == 1:
            return group in (None, dist.GroupMember.NON_GROUP_MEMBER)
        x = torch.tensor([10**rank], device=device)
        group.allreduce([x]).wait()
        seen = x.item(), group.rank(), group._get_backend(device).options._timeout.seconds
        group.shutdown()
        return seen

    assert in_group(3, work) == [(101, 0, 42), True, (101, 1, 42)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("flags", ["SHRINK_DEFAULT", "SHRINK_ABORT"])
def test_the_survivors_of_a_death_shrink_and_go_on(device, flags):
    program = f"""
        device = torch.device("{device}")
        dist.init_process_group("peerheap", device_id=device if device.type == "cuda" else None)
        x = torch.ones(2, device=device)
        dist.barrier()
        if rank == 1:
            time.sleep(0.5)
            os._exit(0)
        try:
            dist.barrier()
        except peerheap.PeerLost as error:
            dist.shrink_group([error.rank], shrink_flags=dist.distributed_c10d.{flags})
        dist.all_reduce(x)
        say("has", dist.get_rank(), x.tolist())
        dist.destroy_process_group()
    """
    assert said(lines_of(3, START + program)) == ["has 0 [2.0, 2.0]", "has 1 [2.0, 2.0]"]


def test_abort_ends_another_threads_wait_and_tells_the_peers(in_group):
    def work(rank, device):
        group = dist.new_group()
        if rank == 0:
            threading.Timer(0.3, c10d._abort_process_group, [group]).start()
            with pytest.raises(peerheap.Error, match="rank 0 aborted" if device.type == "cpu" else "aborted|destroyed"):
                group.barrier().wait()
                group.barrier()
        gather()
        if rank == 1:
            with pytest.raises(peerheap.PeerLost, match="rank 0 aborted"):
                dist.barrier(group)
        with pytest.raises(peerheap.Error, match=r"destroyed|aborted"):
            group.allreduce([torch.ones(1, device=device)]).wait()
        dist.barrier()

    in_group(2, work)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_new_timeout_holds(in_group):
    def work(rank, device):
        longer, shorter = dist.new_group(timeout=timedelta(seconds=4)), dist.new_group()
        longer.set_timeout(timedelta(seconds=0.2))
        c10d._set_pg_timeout(timedelta(seconds=60), longer)
        c10d._set_pg_timeout(timedelta(seconds=0.3), shorter)
        time.sleep(rank)
        dist.barrier(longer)
        if rank == 0:
            with pytest.raises(peerheap.Timeout, match=r"after 0\.3 s waiting for rank 1"):
                dist.barrier(shorter)
        gather()
        c10d._abort_process_group(shorter)

    in_group(2, work)


def test_a_monitored_barrier_names_the_late_rank(in_group):
    def work(rank, device):
        group = dist.new_group()
        group.monitored_barrier(timedelta(seconds=30))
        if rank == 0:
            with pytest.raises(peerheap.Timeout, match=r"after 0\.3 s waiting for rank 1"):
                group.monitored_barrier(timedelta(seconds=0.3))
        gather()
        c10d._abort_process_group(group)

    in_group(2, work)


@pytest.mark.parametrize("call", ["dist.all_reduce(x)", "dist.all_reduce(x, async_op=True).wait()", "dist.recv(x, 1)"])
def test_ctrl_c_ends_a_wait(call):
    program = f"""
        dist.init_process_group("peerheap")
        x = torch.ones(2)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if rank == 0:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                {call}
            except KeyboardInterrupt:
                say("has stopped")
        dist.distributed_c10d._get_default_store().set(f"done {{rank}}", "")
        dist.distributed_c10d._get_default_store().wait(["done 0"])
        time.sleep(0.5 * (rank == 0))
        dist.distributed_c10d._abort_process_group()
    """
    assert said(lines_of(2, START + program)) == ["has stopped"]


@pytest.mark.gpu
def test_a_first_call_does_not_cancel_another_threads_capture():
    program = """
        dist.init_process_group("peerheap")  # before CUDA has started, so that the first call joins
        peerheap.init("cuda:0").empty(1 << 20, "float32")  # dropped, which leaves memory to free
        time.sleep(0.5)
        x, y, graph = torch.ones(4, device="cuda"), torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
        own, capturing, called = torch.cuda.Stream(), threading.Event(), threading.Event()
        y.add_(1)
        torch.cuda.synchronize()

        def capture():
            with torch.cuda.graph(graph):
                y.add_(1)
                capturing.set()
                called.wait()
                y.add_(1)

        thread = threading.Thread(target=capture)
        thread.start()
        capturing.wait()
        with torch.cuda.stream(own):
            dist.all_reduce(x)
            dist.all_reduce(x, async_op=True).wait()
            (dist.recv if rank else dist.send)(x, 1 - rank)
        called.set()
        thread.join()
        graph.replay()
        torch.cuda.synchronize()
        say("has", x.tolist(), y.tolist())
    """
    assert said(lines_of(2, START + program)) == [f"has {[4.0] * 4} {[4.0] * 4}"] * 2


def test_ranks_that_start_together_compile_once_and_say_so(tmp_path):
    from peerheap.torch import _compile

    compiler = tmp_path / "a compiler"
    copy = f'for word; do case $word in -o*) cp "{_compile.BACKEND.library()}" "${{word#-o}}";; esac; done'
    compiler.write_text(f'#!/bin/sh\necho run >> "{tmp_path}/runs"; sleep 1; {copy}\n')
    compiler.chmod(0o755)
    lines = lines_of(
        2, START + '        dist.init_process_group("peerheap")', XDG_CACHE_HOME=tmp_path, CXX=f"'{compiler}'"
    )
    assert sum("peerheap: compiling" in line for line in lines) == 1 and (tmp_path / "runs").read_text() == "run\n"


def test_without_a_compiler_the_error_says_what_to_do(tmp_path):
    program = START + '        dist.init_process_group("peerheap")'
    status, output = launch(1, program, XDG_CACHE_HOME=tmp_path, CXX="/no/such/c++")
    assert status == 1 and "No such file" in output and "python -m peerheap.torch" in output, output


@pytest.mark.skipif(not hasattr(dist.Backend, "_ensure_backend_registered"), reason="this PyTorch has no entry points")
def test_a_program_need_not_import_peerheap(tmp_path):
    declared = re.search(r'\[project.entry-points."(.*)"\]\npeerheap = "(.*)"', (ROOT / "pyproject.toml").read_text())
    (tmp_path / "peerheap-0.dist-info").mkdir()
    (tmp_path / "peerheap-0.dist-info" / "METADATA").write_text("Name: peerheap\nVersion: 0\n")
    (tmp_path / "peerheap-0.dist-info" / "entry_points.txt").write_text(
        "[{}]\npeerheap = {}\n".format(*declared.groups())
    )
    program = f"""
        sys.path.append({str(tmp_path)!r})
        import torch.distributed as dist
        assert "peerheap.torch" not in sys.modules
        dist.init_process_group("peerheap")
        dist.barrier()
        say("has", dist.get_backend())
    """
    assert said(lines_of(2, program)) == ["has peerheap"] * 2
