"""Ranks for the tests: processes that stay up, since importing PyTorch takes longer than most tests."""

import contextlib
import faulthandler
import multiprocessing
import os
import time
import traceback
import warnings
from multiprocessing.connection import wait

import cloudpickle
import pytest

import peerheap

_parent = None


def gather(value=None):
    """Each rank's value, through the test's own process. It is a barrier that works whatever has become of `comm`."""
    _parent.send(("gather", value))
    values = _parent.recv()
    assert values is not None, "another rank has ended"
    return values


def hear_of(failure, comm):
    """For a rank that takes no part in a failure, which `close` would otherwise raise."""
    with pytest.raises(failure):
        for _ in range(3000):
            comm.synchronize()
            time.sleep(0.01)


def _serve(parent, rank, environment):
    global _parent
    _parent = parent
    os.environ.update(environment)
    faulthandler.enable()
    warnings.filterwarnings("ignore", ".*MPS")
    while (job := parent.recv()) is not None:
        try:
            work, size, options = cloudpickle.loads(job)
            with peerheap.init(rank=rank, size=size, all_gather=gather, **options) as comm:
                result = work(comm)
            parent.send(("result", result))
        except BaseException:
            parent.send(("failure", traceback.format_exc()))


class Ranks:
    """`ranks(3, work)` runs `work(comm)` on each of 3 ranks of a new communicator, and gives their results."""

    def __init__(self, memory, machines="", **environment):
        self.memory, self._machines = memory, machines
        self._environment = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1", **environment}
        self._workers = []

    def __call__(self, size, work, **options):
        context = multiprocessing.get_context("spawn")
        while len(self._workers) < size:
            ours, theirs = context.Pipe()
            rank = len(self._workers)
            place = dict.fromkeys(("PEERHEAP_HOST_ID", "NCCL_HOSTID"), self._machines[rank]) if self._machines else {}
            process = context.Process(target=_serve, args=(theirs, rank, {**self._environment, **place}))
            process.start()
            theirs.close()
            self._workers.append((process, ours))

        job = cloudpickle.dumps((work, size, {"memory": self.memory, "timeout": 60, **options}))
        pipes = [pipe for _, pipe in self._workers[:size]]
        try:
            for pipe in pipes:
                pipe.send(job)
            outcomes = self._attend(pipes)
        except BaseException:
            self.close()
            raise
        failures = [f"rank {rank}: {value}" for rank, (kind, value) in enumerate(outcomes) if kind == "failure"]
        assert not failures, "\n".join(failures)
        return [value for _, value in outcomes]

    @staticmethod
    def _attend(pipes):
        ended, gathering = {}, {}
        while len(ended) < len(pipes):
            for pipe in wait([pipe for pipe in pipes if pipe not in ended]):
                kind, value = pipe.recv()
                if kind == "gather":
                    gathering[pipe] = value
                else:
                    ended[pipe] = (kind, value)
            if ended or len(gathering) == len(pipes):
                for pipe in gathering:
                    pipe.send(None if ended else [gathering[each] for each in pipes])
                gathering = {}
        return [ended[pipe] for pipe in pipes]

    def close(self):
        """Lets the workers end by themselves if they can, since killing a client of MPS harms the others."""
        for _, pipe in self._workers:
            with contextlib.suppress(ConnectionError):  # it has crashed
                pipe.send(None)
            pipe.close()
        for process, _ in self._workers:
            process.join(90)
            process.kill()
        self._workers = []
