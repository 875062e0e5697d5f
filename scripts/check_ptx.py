"""Checks the PTX of the kernels for what no test on one GPU can show.

    check_ptx.py FILE.ptx...

All ranks on one GPU share its L2 cache, so a scope that is too narrow, or a missing release, passes every test there
and fails between two GPUs. To show that each rule can fail, it is also run on a copy that breaks it.
"""

import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

ORDERED = re.compile(r"\b(?:(?:ld|st)\.(?:relaxed|acquire|release|volatile)|atom|red|fence|membar)\.[\w.:]+")
GLOBAL_ACCESS = re.compile(r"\b(?:ld|st|atom)\.(?:\w+\.)*global")

# What a kernel needs beyond its failure path, which has one release (the fault) and two acquires (abort and left)
# in every wait that is inlined. Packets are the only 16-byte ordered accesses.
PACKETS = ("st.relaxed.sys.global.v2.b64", "ld.relaxed.sys.global.v2.b64")
CALLS = ("st.release.sys.global.v2.b64", "ld.acquire.sys.global.v2.b64")
RELEASE = "st.release.sys.global.b64"
ACQUIRE = "ld.acquire.sys.global.b64"
FLAGS = "flags"
WITHIN_GPU = "fence.acq_rel.gpu"  # for the private state of the engine that matches messages, and nothing else
TABLE_LOADS = 16  # for one task of a halo plan, whose tables never change
LOCAL = ()  # it shares no word with a peer, or only through the functions that it calls

# By the start of a kernel's name. A kernel that none of these matches fails the check.
NEEDS: dict[str, tuple[str, ...]] = {
    "AllReducePush<": PACKETS,
    "AllReduceOneShot<": (FLAGS,),
    "AllReduceTwoShot<": (FLAGS,),
    "AllReduceDirect<": (FLAGS, *CALLS),
    "AllReduceRing<": (FLAGS,),
    "PipelinedReduce<": (FLAGS,),
    "PipelinedExchange<": (FLAGS,),
    "PipelinedBroadcast>": (FLAGS,),
    "LinkTimer>": (FLAGS,),
    "OrderingTest>": (FLAGS, *PACKETS),
    "AllReduceRmsNormPush<": PACKETS,
    "RmsNorm<": LOCAL,
    "ReduceScatterPush<": PACKETS,
    "ReduceScatter<": (FLAGS, *CALLS),
    "ExchangePush<": PACKETS,
    "Exchange>": (FLAGS, *CALLS),
    "FanOut<": (FLAGS, *CALLS),
    "ExchangeBySplits>": (FLAGS, *CALLS, *PACKETS),
    "Transfer>": (RELEASE,),
    "WaitSignal>": (ACQUIRE,),
    "WaitValue<unsigned int>": ("ld.acquire.sys.global.b32",),
    "WaitValue<unsigned long>": (ACQUIRE,),
    "SignalPad>": ("ld.acquire.sys.global.b32", "st.release.sys.global.b32"),
    "Barrier>": CALLS,
    "CopySlabs>": LOCAL,
    "ReduceSlabs<": LOCAL,
    "Poison>": LOCAL,
    "ScaledCopy>": LOCAL,
    "CopyMatrices<": LOCAL,
    "SumMatrices<": LOCAL,
    "HaloPack<": LOCAL,
    "HaloBegin<(Wire)0": PACKETS[:1],
    "HaloBegin<(Wire)1": (RELEASE,),
    "HaloExchange<(Wire)0": PACKETS,
    "HaloExchange<(Wire)1": (FLAGS,),
    "HaloReverse<(Wire)0": PACKETS,
    "HaloReverse<(Wire)1": (FLAGS,),
    "Dispatch<": (FLAGS,),
    "Combine<": (FLAGS,),
    "EagerKernel>": PACKETS,
    "BufferedKernel>": ("atom.acq_rel.sys.global.add", *CALLS),
    "ProgressKernel>": (ACQUIRE,),
    "run_block<": (*PACKETS, CALLS[0], "fence.acq_rel.sys"),
    "Leader::choose_job(": (CALLS[1], ACQUIRE, WITHIN_GPU),
    "Helper::claim(": (ACQUIRE,),
    "Prologue>": ("st.relaxed.sys.global.b64",),  # a count that the watchdog times, which guards no data
    "Epilogue>": ("st.relaxed.sys.global.b64", "ld.relaxed.sys.global.b64"),
    # The tests' kernels, which use the device API.
    "consume_chunks(": ("ld.acquire.sys.global.b32",),
    "ring_of_": (FLAGS,),
    **dict.fromkeys(("run_audit(", "count_nans(", "census(", "load("), LOCAL),
}


class Function(NamedTuple):
    symbol: str
    name: str  # without namespaces, and without the wrapper that the executor puts round a kernel
    is_kernel: bool
    body: str


def functions(ptx: str) -> list[Function]:
    """The kernels, and the functions that are not inlined."""
    start = r"^(?:\.\w+ )?\.(entry|func) +(?:\([^)]*\) )?(\w+)[^;{]*\{"
    found = list(re.finditer(start + r".*?^\}", ptx, re.MULTILINE | re.DOTALL))
    names = subprocess.check_output(["c++filt"], input="\n".join(match[2] for match in found), text=True).splitlines()
    noise = re.compile(r"^void |\b[a-z][a-z0-9_]*::|\(anonymous namespace\)::|run_on_gpu<")
    return [
        Function(match[2], noise.sub("", name), match[1] == "entry", match[0])
        for match, name in zip(found, names, strict=True)
    ]


def has_flags(body: str) -> bool:
    """Whether there are more releases and acquires than the waits' failure paths account for."""
    reports = body.count("atom.relaxed.sys.global.exch")
    waits = len(re.findall(r"and\.b32\s+%r\d+, %r\d+, 1023;", body))
    return body.count(RELEASE) > reports and body.count(ACQUIRE) > 2 * waits


def faults(ptx: str) -> Iterator[str]:
    for instruction in sorted(set(ORDERED.findall(ptx))):
        counts_locally = instruction.startswith(("atom.global.add", "red.global.add"))  # the tests' own tallies
        is_local = instruction.startswith(("red.and", "atom.shared")) or instruction == WITHIN_GPU
        if ".sys" not in instruction and not is_local and not counts_locally:
            yield f"{instruction} does not have system scope"
    if "ld.global.nc" in ptx:
        yield "ld.global.nc may read a peer's data from a stale cache"

    for symbol, name, is_kernel, body in functions(ptx):
        entries = [needs for start, needs in NEEDS.items() if name.startswith(start)]
        if is_kernel and not entries:
            yield f"{name} has no entry in NEEDS, which says what orders its accesses"
        for need in (need for needs in entries for need in needs):
            if not (has_flags(body) if need == FLAGS else need in body):
                yield f"{name} lacks {need}"
        early = GLOBAL_ACCESS.findall(body.partition("griddepcontrol.wait")[0])
        reads_its_table = "Halo" in name and set(early) == {"ld.global"} and len(early) <= TABLE_LOADS
        if WITHIN_GPU in body and "3p2p" not in symbol:
            yield f"{name} has a fence that does not reach other GPUs"
        if "run_on_gpu" in symbol and early and not reads_its_table:
            yield f"{name} touches memory before it has waited for the stream's earlier kernels"


def swap(old: str, new: str) -> Callable[[str], str]:
    return lambda ptx: ptx.replace(old, new)


BREAKAGES = {
    "a narrow scope": swap("st.relaxed.sys", "st.relaxed.gpu"),
    "a narrow fence": swap("fence.acq_rel.sys", WITHIN_GPU),
    "a weak release": swap("st.release.sys.global.b64", "st.relaxed.sys.global.b64"),
    "a weak acquire": swap("ld.acquire.sys.global.b64", "ld.relaxed.sys.global.b64"),
    "a cached load": swap("ld.global.", "ld.global.nc."),
    "a new kernel": lambda ptx: ptx + "\n.visible .entry unlisted()\n{\nret;\n}\n",
    "a missing wait": swap("griddepcontrol.wait", ""),
}


def main() -> int:
    ptx = "\n".join(Path(path).read_text() for path in sys.argv[1:])
    names = [function.name for function in functions(ptx)]
    found = list(faults(ptx))
    found += [f"there is no kernel {start}" for start in NEEDS if not any(name.startswith(start) for name in names)]
    found += [f"the check misses {what}" for what, damage in BREAKAGES.items() if not any(faults(damage(ptx)))]
    print("\n".join(found) or f"{len(names)} kernels and functions have the right scopes and orders")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
