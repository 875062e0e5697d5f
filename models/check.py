#!/usr/bin/env python3
"""Searches every state of the protocols' models with Spin, and shows that each broken twin is rejected.

    check.py [MODEL...]

Exits with 77 if Spin is not installed. For a case that fails, it prints the commands that repeat it.
"""

import argparse
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

MODELS = Path(__file__).resolve().parent
SKIPPED = 77
MEMORY_MB = 1500
DEPTH = 1_000_000
PATIENCE_S = 300

SOUND = "sound"
DEADLOCK = "deadlock"


@dataclass(frozen=True)
class Case:
    model: str
    defines: str
    expected: str = SOUND  # or DEADLOCK, or a property in common.pml
    large: bool = False  # an optimised verifier saves more time than it takes to compile

    def commands(self) -> list[list[str]]:
        defines = [f"-D{name}" for name in self.defines.split()]
        search = ["./pan", "-n", "-w22", f"-m{DEPTH}"]
        if self.expected == SOUND:
            defines.append("-DSTRICT")
        else:
            # A twin may go wrong in both ways, and which comes first depends on the order of the search.
            search.append("-A" if self.expected == DEADLOCK else "-E")
        # Nearly every transition touches shared memory, so partial order reduction would gain nothing.
        options = ["-O1" if self.large else "-O0", "-w", "-DSAFETY", "-DNOREDUCE", f"-DMEMLIM={MEMORY_MB}"]
        return [["spin", *defines, "-a", f"{self.model}.pml"], ["cc", *options, "-o", "pan", "pan.c"], search]


CASES = (
    Case("packets", "RANKS=2 REDUCE"),
    Case("packets", "RANKS=3"),
    Case("packets", "ONE_HALF", "overwritten"),
    Case("packets", "NO_CALLS", "overwritten"),
    Case("packets", "UNFLUSHED_CLEAR", "overwritten"),
    Case("packets", "CLEAR_ONCE_A_LAP", "stale_data"),
    Case("packets", "ONE_FLAG_A_PACKET", "stale_data"),
    Case("packets", "NO_TOP_BIT", "stale_data"),
    Case("barrier", "RANKS=2"),
    Case("barrier", "RANKS=3"),
    Case("barrier", "NO_RELEASE", "stale_data"),
    Case("barrier", "NO_WRAPAROUND", "left_early"),
    Case("barrier", "EQUAL_COUNT", DEADLOCK),
    Case("barrier", "ONE_CALL_SLOT", DEADLOCK),
    Case("pipeline", "RANKS=2"),
    Case("pipeline", "RANKS=3"),
    Case("pipeline", "RING RANKS=3"),
    Case("pipeline", "RING RANKS=4 CHUNKS=4"),
    Case("pipeline", "TWO_FIRST_CELLS", "overwritten"),
    Case("pipeline", "ONE_LATER_CELL", "overwritten"),
    Case("pipeline", "NO_RELEASE", "stale_data"),
    Case("pipeline", "RING RANKS=3 NO_CREDIT", "overwritten"),
    Case("halo", "RANKS=2"),
    Case("halo", "RANKS=3", large=True),
    Case("halo", "RANKS=3 ONE_WAY"),
    Case("halo", "RANKS=3 ONE_WAY MEETS_ONLY_SENDERS", "overwritten"),
    Case("halo", "ONE_HALF", "overwritten"),
    Case("halo", "SHRINKING_FACE", "stale_data"),
    Case("halo", "NO_RELEASE", "stale_data"),
    Case("halo", "EQUAL_COUNT", DEADLOCK),
    Case("halo", "ONE_ARRIVAL_SLOT", DEADLOCK),
    Case("experts", "RANKS=2"),
    Case("experts", "ONE_HALF", "overwritten"),
    Case("experts", "NO_RELEASE", "stale_data"),
    Case("experts", "NO_ROUND", "overwritten"),
    Case("experts", "ONE_FLAG", DEADLOCK),
    Case("experts", "SILENT_IF_EMPTY", DEADLOCK),
    Case("mismatch", "RANKS=2 CALLS=5"),
    Case("mismatch", "RANKS=3", large=True),
    Case("mismatch", "NO_STALLED_CALLS", DEADLOCK),
    Case("mismatch", "STEPS_DO_NOT_LOOK", DEADLOCK),
    Case("mismatch", "POSTS_ONCE RANKS=3 CALLS=1", DEADLOCK),
    Case("mismatch", "ANY_SEQUENCE", "false_blame"),
    Case("mismatch", "NO_CLEARING CALLS=4", "false_blame"),
    Case("mismatch", "NO_DIRECTION", "wrong_message"),
    Case("mismatch", "UNNUMBERED_GREETING RANKS=3 CALLS=2", "wrong_message"),
    Case("slots", "RANKS=2", large=True),
    Case("slots", "WITH_LARGE"),
    Case("slots", "NO_CREDIT WITH_LARGE", "overwritten"),
    Case("slots", "EARLY_CREDIT", "overwritten"),
    Case("slots", "NO_ACK", "overwritten"),
    Case("slots", "SHARED_SLOT_FIRST", "overwritten"),
    Case("slots", "NO_LAPS", "stale_data"),
    Case("slots", "ONE_LAP_A_HEADER", "stale_data"),
    Case("slots", "NO_CLEARING", "stale_data"),
    Case("slots", "UNRELEASED_CLEAR", "stale_data"),
    Case("slots", "NO_WAITING_COUNT", "wrong_message"),
    Case("slots", "UNSIGNED_CREDIT", DEADLOCK),
    Case("matching", "TAGS=3 OWN_QUEUE", large=True),
    Case("matching", "MESSAGES=4 DEPTH=1", large=True),
    Case("matching", "RANKS=3 TAGS=1 OWN_QUEUE", large=True),
    Case("matching", "NO_ANNOUNCEMENTS", DEADLOCK),
    Case("matching", "NO_RESERVED_SLOT", DEADLOCK),
    Case("matching", "NO_UNEXPECTED_LIST", DEADLOCK),
    Case("matching", "NO_ID", "wrong_message"),
    Case("matching", "LATE_DATA_QUEUES_AGAIN", "wrong_message"),
    Case("matching", "NAMED_SOURCE_FIRST RANKS=3 TAGS=1", "wrong_message"),
    Case("matching", "IDS=2", "wrong_message"),  # an id comes round while it is in use
    Case("ring", "BLOCKS=1 STRANDS=2"),
    Case("ring", "BLOCKS=2"),
    Case("ring", "STRANDS=2 MESSAGES=1 ROWS=3"),
    Case("ring", "NO_CREDIT", "overwritten"),
    Case("ring", "NO_CLEAR_TO_SEND", "overwritten"),
    Case("ring", "ENDS_WHEN_CLAIMED", "overwritten"),
    Case("ring", "NO_COMPARE_AND_SWAP", "stale_data"),
    Case("ring", "UNNUMBERED_STAMPS", "stale_data"),
    Case("ring", "NO_RELEASE", "stale_data"),
    Case("ring", "CLAIM_THEN_WAIT BLOCKS=1 STRANDS=2", DEADLOCK),
    Case("ring", "STAMPS_OVERTAKE"),
    Case("ring", "STAMPS_OVERTAKE STAMPS_EVERY_ROW", DEADLOCK),
    Case("buffered", "MESSAGES=4"),
    Case("buffered", "NO_CREDIT", "overwritten"),
    Case("buffered", "FIRST_CONSUMES MESSAGES=3", "overwritten"),
    Case("buffered", "FIRST_WRITES_HEADER", "stale_data"),
    Case("buffered", "NO_RELEASE", "stale_data"),
    Case("buffered", "NO_SETBACKS", "stale_data"),
    Case("buffered", "NO_WAITING_COUNT", "wrong_message"),
    Case("close", "RANKS=2"),
    Case("close", "NO_SENDER_LOOK", "unreported"),
    Case("close", "NO_UNEXPECTED_LOOK", "unreported"),
    Case("close", "UNFLUSHED_HEADER", "unreported"),
    Case("close", "UNFLUSHED_CLOSE", "unreported"),
    Case("close", "UNRELEASED_CLOSE", "false_blame"),
    Case("abort", "RANKS=2 FAULTS=2"),
    Case("abort", "RANKS=3", large=True),
    Case("abort", "NO_LOOK_BEFORE_FLAG", "spoilt_result"),
    Case("abort", "NO_LOOK_AFTER_STAGING", "spoilt_result"),
    Case("abort", "NO_LOOK_AT_CLOSE", "spoilt_result"),
    Case("abort", "UNFLUSHED_WARNING", "spoilt_result"),
    Case("abort", "WARN_ONE_PEER RANKS=3", "spoilt_result"),
    Case("abort", "NO_NEWS", DEADLOCK),
    Case("leave", "RANKS=2"),
    Case("leave", "RANKS=3"),
    Case("leave", "LEFT_AFTER_POLL", "false_blame"),
    Case("leave", "GOODBYE_TOO_SOON", "false_blame"),
    Case("leave", "NO_LEFT_WORD", DEADLOCK),
)


def verdict(report: str) -> str:
    """What a verifier's report comes to. Only a search that ran to its end is sound."""
    if violated := re.search(r"^pan:\d+: assertion violated \(*(\w+)", report, re.MULTILINE):
        return violated[1]
    if re.search(r"^pan:\d+: invalid end state", report, re.MULTILINE):
        return DEADLOCK
    if re.search(r"too small|MEMLIM bound|out of memory|Search not completed", report):
        return "incomplete"
    return SOUND if re.search(r"errors: 0$", report, re.MULTILINE) else "error"


def search(case: Case, folder: Path) -> tuple[str, str]:
    """Returns the verdict, and the output of the last command that ran."""
    for command in case.commands():
        try:
            done = subprocess.run(
                command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=PATIENCE_S
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return "error", str(error)
        if done.returncode != 0:
            return "error", done.stdout
    return verdict(done.stdout), done.stdout


def check(case: Case) -> bool:
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="peerheap-model-") as folder:
        for model in MODELS.glob("*.pml"):
            shutil.copy(model, folder)
        found, report = search(case, Path(folder))
    states = re.search(r"(\S+) states, stored", report)
    passed = found == case.expected
    print(
        f"{'ok' if passed else 'FAILED':6} {case.model:8} {case.defines:36} {found:14}"
        f"{int(float(states[1])) if states else 0:10,} states {time.monotonic() - start:5.1f} s",
        flush=True,
    )
    if not passed:
        print(f"Expected: {case.expected}.\n{report}\nTo repeat it, in a copy of {MODELS}:")
        print("   ", " && ".join(shlex.join(command) for command in case.commands()))
        print("Then `./pan -r` prints the steps that lead to an error.\n", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help="all, if none is named")
    known = {case.model for case in CASES}
    chosen = set(parser.parse_args().models) or known
    if unknown := chosen - known:
        parser.error(f"there is no model {min(unknown)}; choose from {', '.join(sorted(known))}")
    if shutil.which("spin") is None:
        print("Skipped: spin is not installed.")
        return SKIPPED
    passed = [check(case) for case in CASES if case.model in chosen]
    print(f"{sum(passed)} of {len(passed)} cases are as expected.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
