"""Runs the races of docs/performance.md, saves every program's JSON, and prints the tables.

    scripts/with-mps python3 benchmarks/run_all.py build/bin results/ --page docs/performance.md

Leave out with-mps if each rank has a GPU. NCCL's column needs libnccl.so.2 on the library path, and PyTorch's needs
torchrun; a peer that cannot run leaves its cells empty. The tables from Python need the package too, and for NCCL on a
shared GPU, 2.30 in LD_PRELOAD. If a program fails, its table stays as it was and the others go on.
With no GPU, only the tables for the CPU go into the page.
"""

import argparse
import importlib.util
import json
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from races import COLLECTIVES, DROP_IN_CALLS, Races, Rows

GPU, NCCL, PYTHON, MPI = "a GPU", "NCCL", "torchrun and the package", "a build with MPI"
FLASHINFER = "a build with FlashInfer"
ON_CPU = ("mpi", "process-group")  # the page has all other tables for a GPU
TORCH_CALLS = ("all-reduce", "with `async_op`", "all-gather", "reduce-scatter", "batch")


class Table(NamedTuple):
    columns: str
    measure: Callable[[], Rows]
    needs: tuple[str, ...] = ()


def tables(races: list[Races]) -> dict[str, Table]:
    def stacked(rows: Callable[[Races], Rows]) -> Callable[[], Rows]:
        return lambda: [row for each in races for row in rows(each)]

    def halos() -> Rows:
        every = zip(*map(Races.halo, races), strict=True)
        return [[parts[0][0], *(cell for part in parts for cell in part[1:])] for parts in every]

    fewest, middle, most = races[0], races[len(races) // 2], races[-1]
    return {
        "all-reduce": Table(
            "ranks | size | case | algorithm, blocks | peerheap | NCCL | PyTorch | speed-up",
            stacked(Races.all_reduce),
        ),
        "ordinary": Table("ranks | size | peerheap | NCCL | speed-up", stacked(Races.ordinary)),
        "engines": Table(
            "ranks | call | rows | size | peerheap | best of theirs | speed-up | which",
            stacked(Races.engines),
            (GPU, FLASHINFER),
        ),
        "pinned": Table(
            "ranks | size | algorithm, blocks | all-reduce | all-gather",
            lambda: fewest.pinned() + (middle.pinned() if middle is not fewest else []),
            (GPU,),
        ),
        "late-rank": Table("ranks | size | late by, in us | peerheap | NCCL", middle.late_rank, (GPU, PYTHON)),
        "collectives": Table(
            "ranks | shard" + "".join(f" | {name} | ordinary | NCCL | speed-up" for name in COLLECTIVES),
            stacked(Races.collectives),
        ),
        "rms-norm": Table(
            "ranks | rows | fused | unfused | best baseline | speed-up", stacked(Races.rms_norm), (GPU, PYTHON)
        ),
        "experts": Table(
            "ranks | tokens | peerheap | two copies | of their time | composed | speed-up",
            stacked(Races.experts),
            (GPU, PYTHON),
        ),
        "expert-engines": Table(
            "ranks | tokens | peerheap | FlashInfer, the same job | speed-up | FlashInfer's two calls alone",
            stacked(Races.expert_engines),
            (GPU, FLASHINFER),
        ),
        "overlap": Table(
            "memory | operation | rows | fused | unfused | PyTorch | Triton | collective | matmul | hidden",
            middle.overlap,
            (GPU, PYTHON),
        ),
        "merges": Table(
            "fp16 inputs | peerheap | a plain copy | of its bandwidth | a cudaMemcpy2DAsync each | speed-up",
            fewest.merges,
            (GPU,),
        ),
        "access-checks": Table("repeated check of access to | us", fewest.access_checks, (GPU,)),
        "overheads": Table("what | figure | unit", most.overheads, (GPU,)),
        "python": Table("call | the host's time | in a graph", fewest.python, (PYTHON,)),
        "torch-calls": Table(
            "ranks | size" + "".join(f" | {call} | NCCL" for call in TORCH_CALLS),
            stacked(Races.torch_calls),
            (GPU, PYTHON),
        ),
        "torch-training": Table(
            "ranks | step | peerheap | NCCL | speed-up", stacked(Races.torch_training), (GPU, PYTHON)
        ),
        "drop-in": Table(
            f"ranks | size | {' | '.join(DROP_IN_CALLS)} | of our own API's time", stacked(Races.drop_in), (GPU, NCCL)
        ),
        "drop-in-start": Table("what | drop-in | NCCL", middle.drop_in_start, (GPU, NCCL, PYTHON)),
        "halo": Table("shape" + "".join(f" | {each.ranks} ranks | NCCL | speed-up" for each in races), halos),
        "heat": Table("ranks | peerheap | NCCL | speed-up", middle.heat),
        "messages": Table(
            "pattern | size | algorithm, blocks | peerheap | NCCL | speed-up | of a copy", fewest.messages
        ),
        "pipeline": Table(
            "calls | a step, in ms | with `sync_batch_comm` | the host's time for one exchange, in us",
            middle.pipeline,
            (PYTHON,),
        ),
        "beside-matmul": Table(
            "`CUDA_DEVICE_MAX_CONNECTIONS` | no sends | by kernels | by `copy_engine`",
            fewest.beside_matmul,
            (GPU, PYTHON),
        ),
        "nccl-memory": Table("operation | size | cuda | nccl | ratio", middle.nccl_memory, (NCCL,)),
        "machines": Table("size | peerheap | NCCL | speed-up", middle.machines, (NCCL,)),
        "decode": Table("way | a token | added", middle.decode, (GPU, PYTHON)),
        "mpi": Table("size | peerheap | Open MPI | speed-up", fewest.mpi, (MPI,)),
        "process-group": Table(
            "size | peerheap | Gloo | speed-up | a back end that does nothing", fewest.process_group, (PYTHON,)
        ),
    }


def look_around(programs: Path) -> dict[str, bool]:
    """Which of the tables' needs this machine meets. Prints `peerheap info`, which says why not."""
    info = subprocess.run([programs / "peerheap", "info"], stdout=subprocess.PIPE, text=True, check=True).stdout
    print(info, flush=True)
    return {
        GPU: "\nGPU 0" in info,
        NCCL: "with NCCL" in info,
        PYTHON: bool(shutil.which("torchrun") and importlib.util.find_spec("peerheap")),
        MPI: bool(shutil.which("mpirun")) and (programs / "bench-mpi-all-reduce").exists(),
        FLASHINFER: (programs / "bench-flashinfer").exists(),
    }


def markdown(columns: str, rows: Rows) -> str:
    def text(cell: object) -> str:
        return f"{cell:.{2 * (abs(cell) < 100)}f}" if isinstance(cell, float) else "" if cell is None else str(cell)

    lines = [f"| {columns} |", "|---" * (columns.count("|") + 1) + "|"]
    return "\n".join(lines + [f"| {' | '.join(map(text, row))} |" for row in rows]) + "\n"


def put_in_page(page: Path, name: str, table: str) -> None:
    """In place of the table, or the line, that follows the comment with its name."""
    marker = f"<!-- {name} -->\n"
    contents, found = re.subn(re.escape(marker) + r"(.+\n)*", lambda _: marker + table, page.read_text())
    if found != 1:
        raise SystemExit(f"{page} must have the line {marker.strip()} once")
    page.write_text(contents)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("programs", type=Path, help="the folder that holds the peerheap tool")
    parser.add_argument("results", type=Path, help="a folder for the JSON")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--only", nargs="+", metavar="TABLE", help="such as all-reduce, collectives, halo or overlap")
    parser.add_argument("--reuse", action="store_true", help="run only the programs whose JSON is not in the folder")
    parser.add_argument("--page", type=Path, help="also put the tables in this page, and the plot beside it")
    arguments = parser.parse_args()
    arguments.results.mkdir(parents=True, exist_ok=True)

    folders = arguments.programs, arguments.results
    every = tables([Races(*folders, ranks, arguments.reuse) for ranks in sorted(arguments.ranks)])
    if unknown := set(arguments.only or []) - set(every):
        parser.error(f"there is no table {unknown.pop()}; choose from {', '.join(every)}")
    has, failed = look_around(arguments.programs), []
    for name in arguments.only or every:
        lacking = [need for need in every[name].needs if not has[need]]
        if lacking and not arguments.only:
            print(f"skipped: {name}, which needs {lacking[0]}\n")
            continue
        try:
            table = markdown(every[name].columns, every[name].measure())
        except subprocess.CalledProcessError as error:
            failed.append(f"{name} failed: `{shlex.join(error.cmd)}` exited with {error.returncode}")
            continue
        except json.JSONDecodeError as error:
            failed.append(f"{name} failed: its results are not JSON: {error}")
            continue
        print(table, flush=True)
        if arguments.page and (has[GPU] or arguments.reuse or name in ON_CPU):
            put_in_page(arguments.page, name, table)
            if name == "overlap":
                shutil.copy(arguments.results / "timeline.svg", arguments.page.parent)
    if failed:
        raise SystemExit("\n".join(failed))


if __name__ == "__main__":
    main()
