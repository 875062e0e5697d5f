"""Ctrl-C, and other signals whose handlers run while a call waits."""

import pytest

from programs import launch, lines_of

# Rank 0 makes a call that rank 1 does not. The deadline is far beyond that of the test.
STUCK = """
hosts = peerheap.init("cpu")
comm = peerheap.init("{device}", timeout=1000, on_error=lambda error: None, max_blocks=2)
x = comm.empty(1 << 20, "float32")
halo = comm.halo(x, [2], [1])
signal.signal(signal.SIGINT, signal.default_int_handler)
if comm.rank == 0:
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        {call}
    except KeyboardInterrupt:
        say("interrupted")
hosts.barrier()
"""


@pytest.mark.parametrize(
    ("call", "operation"),
    [
        ("comm.barrier()", "barrier"),
        ("comm.wait_signal(1)", "wait_signal"),
        ("comm.all_reduce(x)", "all_reduce"),
        ("comm.empty(1, 'int8')", "empty"),
        ("comm.halo(x, [2], [1])", "halo"),
        ("halo.exchange(x)", "halo.exchange"),
        ("comm.split(0)", "split"),
    ],
)
def test_ctrl_c_ends_a_call_and_the_other_ranks_are_told(call, operation):
    after = """
try:
    comm.wait_signal(1 - comm.rank, 9)
except peerheap.PeerLost as error:
    say(error)
say(comm.shrink().all_reduce(np.ones(1)))
"""
    told = f"rank 0 was interrupted in {operation}"
    assert lines_of(2, STUCK.format(device="cpu", call=call) + after) == ["[2.]", "[2.]", "interrupted", told, told]


@pytest.mark.parametrize("call", ["peerheap.init('cpu', timeout=1000)", "comm.shrink()"])
def test_ctrl_c_ends_joining(call):
    after = "say(peerheap.init('cpu', timeout=30).size)"
    assert lines_of(2, STUCK.format(device="cpu", call=call) + after) == ["2", "2", "interrupted"]


@pytest.mark.parametrize("call", ["comm.synchronize()", "comm.barrier()", "comm.close()"])
def test_ctrl_c_ends_a_wait_for_another_threads_call(call):
    program = STUCK.format(device="cpu", call=call).replace(
        "    threading.Timer",
        "    threading.excepthook = lambda caught: None\n"
        "    threading.Thread(target=comm.barrier, daemon=True).start()\n"
        "    time.sleep(0.5)\n"
        "    threading.Timer",
    )
    _, output = launch(2, program)  # the peer's exit status tells of it, if the communicator has failed
    assert "interrupted" in output.splitlines() and "Traceback" not in output, output


@pytest.mark.gpu
def test_ctrl_c_ends_synchronize_and_the_operation_goes_on():
    after = """
if comm.rank == 1:
    comm.barrier()
comm.synchronize()
say("done")
"""
    program = STUCK.format(device="cuda", call="comm.barrier(); comm.synchronize()") + after
    assert lines_of(2, program, PYTHONWARNINGS="ignore") == ["done", "done", "interrupted"]


@pytest.mark.parametrize(
    ("handler", "said"),
    [
        ("other.barrier()", "handled"),
        ("comm.close()", "handled"),
        ("comm.empty(1, 'int8')", "empty: a signal handler cannot use the communicator whose wait it has interrupted"),
    ],
)
def test_a_handler_that_returns_leaves_the_call_to_finish(handler, said):
    program = f"""
        comm, hosts = peerheap.init("cpu", timeout=60), peerheap.init("cpu", timeout=60)
        other = comm.split(comm.rank)

        def handler(*_):
            try:
                {handler}
                say("handled")
            except peerheap.InvalidArgument as error:
                say(error)
            hosts.barrier()

        x = np.ones(1)
        if comm.rank == 0:
            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, 0.3)
        else:
            hosts.barrier()
        say(comm.all_reduce(x))
    """
    assert lines_of(2, program) == ["[2.]", "[2.]", said]


@pytest.mark.gpu
@pytest.mark.parametrize("handler", ["signal.default_int_handler", "lambda *_: sys.exit(3)"])
def test_one_signal_ends_a_program_whose_operation_is_stuck(handler):
    program = f"""
        signal.signal(signal.SIGINT, {handler})
        with peerheap.init("cuda", timeout=1000) as comm:
            other = comm.split(0)
            other.wait_signal(0)
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            with other:
                other.synchronize()
    """
    status, output = launch(1, program)
    assert status in (3, 128 + 2), output
