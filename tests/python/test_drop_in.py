"""`peerheap nccl`, and processes that reach the drop-in libnccl.so.2 through ctypes, as serving engines do."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest

from programs import run

ROOT = Path(__file__).parents[2]
PEERHEAP = sys.executable, "-m", "peerheap"

# It imports nothing of peerheap's, and reads no launcher's variables.
CLIENT = """
import ctypes, os, signal, sys, time
from ctypes import byref, c_float, c_int, c_size_t, c_void_p
from pathlib import Path

nccl = ctypes.CDLL("libnccl.so.2")
nccl.ncclGetLastError.restype = ctypes.c_char_p
folder, rank, size = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])

class Id(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 128)]

def check(result):
    if result != 0:
        raise RuntimeError(f"{result}: {nccl.ncclGetLastError(None).decode()}")

def publish(name, data=b""):
    (folder / f"{name}.part").write_bytes(data)
    (folder / f"{name}.part").rename(folder / name)

def await_file(name):
    while not (folder / name).exists():
        time.sleep(0.01)
    return (folder / name).read_bytes()

def shared_id(name="id", make=nccl.ncclGetUniqueId):
    if rank == 0:
        check(make(byref(made := Id())))
        publish(name, bytes(made))
    return Id.from_buffer_copy(await_file(name))

def as_from_another_machine(id):
    id.bytes[16] ^= 1
    return id

def init(id, size=size):
    check(nccl.ncclCommInitRank(byref(comm := c_void_p()), size, id, rank))
    return comm

def enqueue_sum(comm, op=0):
    x = c_float(rank + 1)
    check(nccl.ncclAllReduce(byref(x), byref(x), c_size_t(1), 7, op, comm, None))
    return x

def failure_of(call, *arguments):
    try:
        call(*arguments)
    except RuntimeError as error:
        return str(error)
"""


@pytest.fixture
def clients(tmp_path):
    def outputs(size, program, statuses=None, **settings):
        command = *PEERHEAP, "nccl", "--", sys.executable, "-c", CLIENT + textwrap.dedent(program), tmp_path
        options = {"env": os.environ | {"PEERHEAP_MEMORY": "host"} | settings, "text": True}
        ranks = [
            subprocess.Popen(
                [*command, str(rank), str(size)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
            )
            for rank in range(size)
        ]
        try:
            said = [rank.communicate(timeout=120)[0].strip() for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
        assert [rank.returncode for rank in ranks] == (statuses or [0] * size), said
        return said

    return outputs


@pytest.fixture
def other(fake_nccl):
    """A library that stands for NVIDIA's, and adds 1000 to a sum."""
    return {"PEERHEAP_NCCL_LIBRARY": str(Path(fake_nccl["PEERHEAP_NCCL_LIBRARY"]).with_name("libother-nccl.so"))}


def library():
    status, path = run(*PEERHEAP, "nccl", "--path")
    assert status == 0, path
    return Path(path.strip())


def symbols(file, which):
    return set(re.findall(r" (nccl[A-Z]\w+)$", run("nm", "--dynamic", which, file)[1], re.M))


def test_ranks_meet_by_an_id_and_one_line_says_where(clients):
    said = clients(3, "print(enqueue_sum(init(shared_id())).value)", NCCL_DEBUG="info")
    for rank, lines in enumerate(said):
        assert re.fullmatch(rf"NCCL INFO peerheap: rank {rank} of 3 runs on peerheap .* this machine\n6.0", lines)


@pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")
def test_vllms_wrapper_finds_the_library_and_calls_it(clients):
    program = """
        import torch
        from vllm.distributed.device_communicators import pynccl_wrapper as vllm

        library, kind = vllm.NCCLLibrary(), vllm.ncclDataTypeEnum.from_torch(torch.bfloat16)
        if rank == 0:
            publish("id", bytes(library.ncclGetUniqueId().internal))
        comm = library.ncclCommInitRank(size, library.unique_id_from_bytes(await_file("id")), rank)
        x, total, both, theirs = (torch.full((count,), rank + 1.0, dtype=torch.bfloat16) for count in (1, 1, 2, 1))
        library.ncclAllReduce(x.data_ptr(), total.data_ptr(), 1, kind, vllm.ncclRedOpTypeEnum.ncclSum, comm, None)
        library.ncclAllGather(x.data_ptr(), both.data_ptr(), 1, kind, comm, None)
        library.ncclGroupStart()
        library.ncclSend(x.data_ptr(), 1, kind, 1 - rank, comm, None)
        library.ncclRecv(theirs.data_ptr(), 1, kind, 1 - rank, comm, None)
        library.ncclGroupEnd()
        library.ncclCommDestroy(comm)
        print(torch.cat([total, both, theirs]).tolist())
    """
    assert [said.splitlines()[-1] for said in clients(2, program)] == ["[3.0, 1.0, 2.0, 2.0]", "[3.0, 1.0, 2.0, 1.0]"]


def test_the_survivors_of_a_death_name_it_shrink_and_grow_again(clients):
    program = """
        if rank < 3:
            comm = init(shared_id(), 3)
            enqueue_sum(comm)
            publish(f"summed {rank}")
            if rank == 1:
                await_file("summed 0"), await_file("summed 2")
                os.kill(os.getpid(), signal.SIGKILL)
            print(failure_of(enqueue_sum, comm))
            check(nccl.ncclCommGetAsyncError(comm, byref(state := c_int())))
            check(nccl.ncclCommShrink(comm, byref(c_int(1)), 1, byref(rest := c_void_p()), None, 1))
            check(nccl.ncclCommAbort(comm))
            print(state.value, enqueue_sum(rest).value)
        id = shared_id("growth", lambda id: nccl.ncclCommGetUniqueId(rest, id))
        arguments = (None, 3, byref(id), 2) if rank == 3 else (rest, 3, None if rank else byref(id), -1)
        check(nccl.ncclCommGrow(*arguments, byref(grown := c_void_p()), None))
        print(enqueue_sum(grown).value)
    """
    said = clients(4, program, statuses=[0, -9, 0, 0])
    for survivor in said[0], said[2]:
        assert re.search(r"^6: peerheap: rank 1 died .*\n6 4.0\n8.0", survivor, re.M), survivor
    assert said[3] == "8.0"


@pytest.mark.parametrize("seed", range(6))
def test_a_death_amid_any_call_ends_the_survivors_waits(clients, seed):
    program = f"""
        import random, threading
        draw = random.Random({seed})
        comm, victim, fatal_step = init(shared_id()), draw.randrange(size), draw.randrange(20)
        x, y = (c_float * (3 << 20))(), (c_float * (3 << 20))()
        def ring(count):
            nccl.ncclGroupStart()
            nccl.ncclSend(x, count, 7, (rank + 1) % size, comm, None)
            nccl.ncclRecv(y, count, 7, (rank - 1) % size, comm, None)
            return nccl.ncclGroupEnd()
        calls = [
            ring,
            lambda count: nccl.ncclAllReduce(x, y, count, 7, 0, comm, None),
            lambda count: nccl.ncclAlltoAll(x, y, count, 7, comm, None),
            lambda count: nccl.ncclGather(x, y, count, 7, 1, comm, None),
        ]
        step = 0
        while draw.choice(calls)(c_size_t(draw.choice([1, 10_000, 1 << 20]))) == 0:
            if rank == victim and step == fatal_step:
                threading.Timer(0.002, os._exit, [0]).start()
            step += 1
        print(f"rank {{victim}} died" in nccl.ncclGetLastError(None).decode())
    """
    said = clients(3, program)
    assert sum("True" in lines.splitlines() for lines in said) == 2, said


@pytest.mark.parametrize("ending", ["pass", "check(nccl.ncclCommFinalize(comm)), check(nccl.ncclCommDestroy(comm))"])
def test_a_rank_that_has_finished_may_end_without_a_word(clients, ending):
    program = f"""
        comm = init(shared_id())
        x = enqueue_sum(comm)
        if rank == 2:
            os._exit(0)
        time.sleep(0.5)
        check((nccl.ncclSend if rank else nccl.ncclRecv)(byref(x), c_size_t(1), 7, 1 - rank, comm, None))
        {ending}
        print(x.value)
    """
    assert clients(3, program) == ["6.0", "6.0", ""]


def test_ranks_that_come_at_once_meet_in_a_socket_folder(clients, tmp_path):
    program = """
        for _ in range(40):
            check(nccl.ncclCommInitAll(comms := (c_void_p * 4)(), 4, None))
            for comm in comms:
                check(nccl.ncclCommDestroy(c_void_p(comm)))
    """
    assert clients(1, program, PEERHEAP_SOCKET_DIR=str(tmp_path), PEERHEAP_TIMEOUT="30") == [""]


def test_a_death_while_others_are_missing_is_named(clients):
    program = """
        id = shared_id()
        if rank == 1:
            signal.alarm(5)
        print(failure_of(init, id, 3))
    """
    assert "rank 1 died while the ranks were joining" in clients(2, program, statuses=[0, -14])[0]


def test_a_deadline_can_be_set(clients):
    [said] = clients(1, "print(failure_of(init, shared_id(), 3))", PEERHEAP_TIMEOUT="0.2")
    assert said == "6: peerheap: ranks 1, 2 did not join within 0.2 s"


PASSED_ON = """
        check(nccl.ncclGroupStart())
        x = enqueue_sum(comm)
        before = x.value
        check(nccl.ncclGroupEnd())
        check(nccl.ncclDevCommCreate(comm, None, byref(blocks := c_int())))
        check(nccl.ncclCommSplit(comm, 0, 0, byref(child := c_void_p()), None))
        print(before - rank, x.value, enqueue_sum(child).value, blocks.value, failure_of(enqueue_sum, comm, 1))
        open_comms = ctypes.CDLL(os.environ["PEERHEAP_NCCL_LIBRARY"]).otherNcclOpenComms
        check(nccl.ncclGroupStart())
        check(nccl.ncclCommDestroy(child))
        check(nccl.ncclCommAbort(comm))
        assert open_comms() == 2
        check(nccl.ncclGroupEnd())
        assert open_comms() == 0
"""


@pytest.mark.parametrize("distant", [[2], [0, 1], [0, 1, 2]])
def test_a_communicator_that_spans_machines_goes_whole_to_nccl(clients, other, distant):
    start = f"""
        comm = init(as_from_another_machine(shared_id()) if rank in {distant} else shared_id())
    """
    for lines in clients(3, start + PASSED_ON, NCCL_DEBUG="INFO", **other):
        assert "of 3 goes to NVIDIA's NCCL, since not all ranks are on the machine that made the id" in lines
        assert lines.endswith("1.0 1006.0 1006.0 1 4: the other library has only sums")


def test_the_maker_of_an_id_can_ask_for_nccl(clients, other):
    start = """
        os.environ["PEERHEAP_NCCL_PASS_ON"] = str(int(rank == 0))
        comm = init(shared_id())
    """
    assert clients(2, start + PASSED_ON, **other) == ["1.0 1003.0 1003.0 1 4: the other library has only sums"] * 2


def test_nccl_reaches_its_own_functions_through_the_drop_in(clients, other):
    program = """
        other = ctypes.CDLL(os.environ["PEERHEAP_NCCL_LIBRARY"])
        print(other.ncclCommInitAll(byref(c_void_p()), 1, None))
        os.environ["PEERHEAP_NCCL_PASS_ON"] = "1"
        check(nccl.ncclCommInitAll(byref(comm := c_void_p()), 1, None))
        print(enqueue_sum(comm).value)
    """
    assert clients(1, program, **other) == ["0\n1001.0"]


def test_ranks_of_one_machine_do_not_need_nvidias_library_to_work(clients):
    """Without a GPU, its trial communicator fails."""
    files = [*Path(find_spec("torch").origin).parents[1].glob("nvidia/nccl/lib/libnccl.so.2")]
    if not files:
        pytest.skip("this PyTorch has no NCCL")
    program = """
        id = shared_id()
        assert id.bytes[15] == 1  # it holds an id of NVIDIA's
        time.sleep(4 * rank)
        print(enqueue_sum(init(id)).value)
    """
    said = clients(2, program, PEERHEAP_NCCL_LIBRARY=str(files[0]), NCCL_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    assert [lines.splitlines()[-1] for lines in said] == ["3.0", "3.0"]


def test_a_late_rank_is_not_taken_for_a_distant_one(clients, other):
    program = """
        import threading
        id = shared_id()
        other = ctypes.CDLL(os.environ["PEERHEAP_NCCL_LIBRARY"])
        def tell_of_trial():
            while other.otherNcclMadeComms() == 0:
                time.sleep(0.01)
            publish(f"trial {rank}")
        if rank == 2:
            await_file("trial 0"), await_file("trial 1")
        else:
            threading.Thread(target=tell_of_trial).start()
        comm = init(id)
        refusal = failure_of(check, nccl.ncclDevCommCreate(comm, None, None))
        print(enqueue_sum(comm).value, other.otherNcclOpenComms(), "PEERHEAP_NCCL_PASS_ON=1" in refusal)
    """
    assert clients(3, program, **other) == ["6.0 0 True"] * 3


def test_a_distant_rank_without_nccl_says_so(clients):
    [said] = clients(1, "print(failure_of(init, as_from_another_machine(shared_id())))")
    assert said.startswith("5: peerheap: rank 0 needs NVIDIA's NCCL")


def test_peerheap_finds_the_nccl_behind_the_drop_in(other, tmp_path):
    shutil.copy(other["PEERHEAP_NCCL_LIBRARY"], tmp_path / "libnccl.so.2")
    program = "import ctypes as c; c.CDLL('libnccl.so.2').ncclGetVersion(c.byref(v := c.c_int())); print(v.value)"
    search = f"{tmp_path}:{library().parents[1]}"
    settings = os.environ | {"PEERHEAP_NCCL_LIBRARY": str(library()), "LD_LIBRARY_PATH": search}
    assert run(*PEERHEAP, "nccl", "--", sys.executable, "-c", program, env=settings) == (0, "29999\n")


def test_pytorch_loads_on_it():
    torch = Path(find_spec("torch").origin).parent
    wanted = symbols(torch / "lib/libtorch_cuda.so", "--undefined-only")
    if not wanted:
        pytest.skip("this PyTorch has no NCCL")
    assert wanted - symbols(library(), "--defined-only") == set()

    program = """
import torch
print(torch.cuda.nccl.unique_id()[:11].decode())
"""
    settings = os.environ | {"PEERHEAP_MEMORY": "host"}
    status, output = run(*PEERHEAP, "nccl", "--", sys.executable, "-c", program, env=settings)
    assert (status, output.splitlines()[-1]) == (0, "peerheap id"), output


@pytest.mark.parametrize("operation", ["all-reduce", "reduce-scatter", "broadcast", "send-recv"])
def test_the_benchmark_races_it(operation):
    command = *PEERHEAP, "bench", operation, "--drop-in", "--sizes=1K"
    status, output = run(*command, env=os.environ | {"PEERHEAP_MEMORY": "host"})
    assert (status, "NCCL: peerheap's drop-in" in output, "speed-up" in output) == (0, True, True), output


def test_the_manual_lists_each_symbol():
    listed = set(re.findall(r"`(nccl[A-Z]\w+)`", (ROOT / "docs/nccl.md").read_text().split("## Symbols")[1]))
    assert {name.removesuffix("Config") for name in symbols(library(), "--defined-only")} - listed == set()


def test_the_command_keeps_what_the_user_has_set(tmp_path):
    settings = os.environ | {"LD_PRELOAD": "libm.so.6", "VLLM_NCCL_SO_PATH": "/their/libnccl.so"}
    names = "LD_PRELOAD", "VLLM_NCCL_SO_PATH", "SGLANG_NCCL_SO_PATH", "PEERHEAP_NCCL_LIBRARY"
    _, output = run(*PEERHEAP, "nccl", "--", "printenv", *names, env=settings)
    assert output.splitlines() == [f"{library()}:libm.so.6", str(library()), str(library()), "/their/libnccl.so"]
    assert run(*PEERHEAP, "nccl", "--", "sh", "-c", "exit 3") == (3, "")
    assert run(*PEERHEAP, "nccl", "--", tmp_path / "missing")[0] == 127
    assert run(*PEERHEAP, "nccl")[0] == 2
