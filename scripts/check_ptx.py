"""Checks the PTX of the kernels for what no test on one GPU can show.

    check_ptx.py FILE.ptx...

All ranks on one GPU share its L2 cache, so a scope that is too narrow, or a missing release, passes every test there
and fails between two GPUs. To show that each rule can fail, it is also run on a copy that breaks it.
"""

import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

ORDERED = re.compile(r"\b(?:(?:ld|st)\.(?:relaxed|acquire|release|volatile)|atom|red|fence|membar)\.[\w.:]+")
GLOBAL_ACCESS = re.compile(r"\b(?:ld|st|atom)\.(?:\w+\.)*global")

# What a kernel needs beyond its failure path, which has one release (the fault) and two acquires (abort and left)
# in every wait. Packets are the only 16-byte ordered accesses.
PACKETS = ("st.relaxed.sys.global.v2.b64", "ld.relaxed.sys.global.v2.b64")
CALLS = ("st.release.sys.global.v2.b64", "ld.acquire.sys.global.v2.b64")
FLAGS = "flags"
WITHIN_GPU = "fence.acq_rel.gpu"  # for the private state of the engine that matches messages, and nothing else
TABLE_LOADS = 12  # for one task of a halo plan, whose tables never change
NEEDS: dict[str, tuple[str, ...]] = {
    "AllReducePush": PACKETS,
    "AllReduceOneShot": (FLAGS,),
    "AllReduceTwoShotStaged": (FLAGS,),
    "AllReduceTwoShotI": (FLAGS, *CALLS),
    "AllReduceRmsNormPush": PACKETS,
    "ReduceScatterPush": PACKETS,
    "13ReduceScatterI": (FLAGS, *CALLS),
    "ExchangePush": PACKETS,
    "8ExchangeE": (FLAGS, *CALLS),
    "6SpreadI": (FLAGS, *CALLS),
    "ExchangeBySplits": (FLAGS, *CALLS, *PACKETS),
    "WaitValueIj": ("ld.acquire.sys.global.b32",),
    "consume_chunks": ("ld.acquire.sys.global.b32",),
    "SignalPad": ("ld.acquire.sys.global.b32", "st.release.sys.global.b32"),
    "Barrier": CALLS,
    "HaloBeginILNS2_4WireE0": PACKETS[:1],
    "HaloBeginILNS2_4WireE1": ("st.release.sys.global.b64",),
    "HaloExchangeILNS2_4WireE0": PACKETS,
    "HaloExchangeILNS2_4WireE1": (FLAGS,),
    "HaloReverseILNS2_4WireE0": PACKETS,
    "HaloReverseILNS2_4WireE1": (FLAGS,),
    "11EagerKernelE": PACKETS,
    "3p2p9run_block": (*PACKETS, CALLS[0], "fence.acq_rel.sys"),
    "6Leader10choose_job": (CALLS[1], "ld.acquire.sys.global.b64", WITHIN_GPU),
    "6Helper5claim": ("ld.acquire.sys.global.b64",),
    "6Depart": ("st.release.sys.global.b64",),
    "6ArriveE": ("st.release.sys.global.b64", "ld.acquire.sys.global.b64"),
    "ring_of_": (FLAGS,),
}


def kernels(ptx: str) -> Iterator[tuple[str, str]]:
    """With the functions that are not inlined."""
    start = r"^(?:\.\w+ )?\.(?:entry|func) +(?:\([^)]*\) )?(\w+)[^;{]*\{"
    for match in re.finditer(start + r".*?^\}", ptx, re.MULTILINE | re.DOTALL):
        yield match[1], match[0]


def has_flags(body: str) -> bool:
    """Whether there are more releases and acquires than the waits' failure paths account for."""
    reports = body.count("atom.relaxed.sys.global.exch")
    waits = len(re.findall(r"and\.b32\s+%r\d+, %r\d+, 1023;", body))
    return body.count("st.release.sys.global.b64") > reports and body.count("ld.acquire.sys.global.b64") > 2 * waits


def faults(ptx: str) -> Iterator[str]:
    for instruction in sorted(set(ORDERED.findall(ptx))):
        counts_locally = instruction.startswith(("atom.global.add", "red.global.add"))  # the tests' own tallies
        is_local = instruction.startswith("red.and") or instruction == WITHIN_GPU
        if ".sys" not in instruction and not is_local and not counts_locally:
            yield f"{instruction} does not have system scope"
    if "ld.global.nc" in ptx:
        yield "ld.global.nc may read a peer's data from a stale cache"

    for name, body in kernels(ptx):
        for need in (need for part, needs in NEEDS.items() if part in name for need in needs):
            if not (has_flags(body) if need == FLAGS else need in body):
                yield f"{name} lacks {need}"
        early = GLOBAL_ACCESS.findall(body.partition("griddepcontrol.wait")[0])
        reads_its_table = "Halo" in name and set(early) == {"ld.global"} and len(early) <= TABLE_LOADS
        if WITHIN_GPU in body and "3p2p" not in name:
            yield f"{name} has a fence that does not reach other GPUs"
        if "run_on_gpu" in name and early and not reads_its_table:
            yield f"{name} touches memory before it has waited for the stream's earlier kernels"


def swap(old: str, new: str) -> Callable[[str], str]:
    return lambda ptx: ptx.replace(old, new)


BREAKAGES = {
    "a narrow scope": swap("st.relaxed.sys", "st.relaxed.gpu"),
    "a narrow fence": swap("fence.acq_rel.sys", WITHIN_GPU),
    "a weak release": swap("st.release.sys.global.b64", "st.relaxed.sys.global.b64"),
    "a weak acquire": swap("ld.acquire.sys.global.b64", "ld.relaxed.sys.global.b64"),
    "a cached load": swap("ld.global.", "ld.global.nc."),
    "a missing wait": swap("griddepcontrol.wait", ""),
}


def main() -> int:
    ptx = "\n".join(Path(path).read_text() for path in sys.argv[1:])
    names = [name for name, _ in kernels(ptx)]
    found = list(faults(ptx))
    found += [f"there is no kernel {part}" for part in NEEDS if not any(part in name for name in names)]
    found += [f"the check misses {what}" for what, damage in BREAKAGES.items() if not any(faults(damage(ptx)))]
    print("\n".join(found) or f"{len(names)} kernels and functions have the right scopes and orders")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
