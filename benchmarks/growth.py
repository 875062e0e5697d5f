"""What pairs, communicators and allocations cost, at a usual number and at ten times that.

peerheap launch -n 12 -- python benchmarks/growth.py pairs
peerheap launch -n 2 -- python benchmarks/growth.py communicators allocations
"""

import os
import sys
import time
from pathlib import Path

import numpy as np

import peerheap


def shared_and_resident_bytes() -> int:
    """Of the machine's shared memory, and this process's own."""

    def field(path: str, name: str) -> int:
        return 1024 * int(Path(path).read_text().partition(name + ":")[2].split()[0])

    return field("/proc/meminfo", "Shmem") + int(os.environ["PEERHEAP_SIZE"]) * field("/proc/self/status", "RssAnon")


def pairs(comm: peerheap.Communicator) -> list[str]:
    others = [rank for rank in range(comm.size) if rank != comm.rank]
    inbox, word = np.zeros((comm.size, 1)), np.ones(1)
    comm.barrier()
    before = shared_and_resident_bytes()
    comm.barrier()
    comm.batch(
        [*(peerheap.Send(word, peer) for peer in others), *(peerheap.Recv(inbox[peer], peer) for peer in others)]
    ).wait()
    comm.barrier()
    count = comm.size * len(others)
    each = (shared_and_resident_bytes() - before) / count
    comm.barrier()
    return [f"{count} directed pairs: {each / 1024:.0f} KiB each"]


def communicators(comm: peerheap.Communicator) -> list[str]:
    lines = []
    for count in (20, 200):
        start = time.perf_counter()
        children = [comm.split(0) for _ in range(count)]
        seconds, threads, busy = time.perf_counter() - start, len(os.listdir("/proc/self/task")), time.process_time()
        time.sleep(3)
        idle = (time.process_time() - busy) / 3
        lines.append(
            f"{len(children)} communicators: {seconds:.2f} s, {threads} threads, {idle:.2%} of a core when idle"
        )
        children.clear()
    return lines


def allocations(comm: peerheap.Communicator) -> list[str]:
    lines = []
    for count in (2_000, 20_000):
        with comm.split(0) or comm as fresh:
            start = time.process_time()
            buffers = [fresh.empty(8, "uint8") for _ in range(count)]
            lines.append(f"{len(buffers)} allocations: {time.process_time() - start:.2f} s of processor time")
    return lines


def main() -> None:
    with peerheap.init("cpu") as comm:
        for name in sys.argv[1:]:
            lines = {"pairs": pairs, "communicators": communicators, "allocations": allocations}[name](comm)
            if comm.rank == 0:
                print(*lines, sep="\n")


if __name__ == "__main__":
    main()
