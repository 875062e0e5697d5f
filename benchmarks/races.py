"""Makes the rows of each table, for one number of ranks."""

import shutil
from statistics import median
from typing import Any

from runner import Results, Runner

KIB, MIB = 1 << 10, 1 << 20
SMALL, LARGER, LARGEST = [KIB, 16 * KIB], [128 * KIB, MIB], 32 * MIB
TORCH_BLOCKS = 24
COLLECTIVES = ("all-gather", "reduce-scatter", "all-to-all")
SHARDS = [*SMALL, *LARGER, LARGEST]
DROP_IN_CALLS = ("all-reduce", *COLLECTIVES, "broadcast", "reduce")
MOST_FOR_FLASHINFER_EXPERTS = 4  # ranks; the program refuses more on one GPU
USUAL_QUEUES = "CUDA_DEVICE_MAX_CONNECTIONS=8"  # CUDA's default, which MPS lowers

Rows = list[list[object]]


def readable(size: int) -> str:
    return f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB" if size >= KIB else f"{size} B"


def sizes(*each: int) -> str:
    return "--sizes=" + ",".join(map(str, each))


def how(result: dict[str, Any]) -> str:
    return f"{result['algorithm']}, {result['blocks']}"


def against(ours: float, *peers: float | None) -> list[object]:
    """Our time, the best peer's, and the speed-up."""
    best = min((time for time in peers if time), default=None)
    return [ours, best, best and best / ours]


class Races(Runner):
    def all_reduce(self) -> Rows:
        theirs = self.torchrun("torch", "torch_all_reduce.py") if shutil.which("torchrun") else []
        torch = {result["bytes"]: result["microseconds"] for result in theirs}
        # One launch of each kind, since loading NCCL takes longer than the races.
        options = sizes(*SMALL, *LARGER, LARGEST), "--buffers=ordinary,symmetric", "--max-blocks=0,256"
        every = self.bench("all", "all-reduce", *options)
        by_case = {(result["bytes"], result["buffers"], i % 2 == 1): result for i, result in enumerate(every)}
        options = "--buffers=ordinary", "--no-dependent-launch", "--no-nccl"
        independent = self.bench("independent", "all-reduce", sizes(*SMALL), *options)
        equal = min(TORCH_BLOCKS, by_case[LARGEST, "symmetric", True]["blocks"])
        options = sizes(LARGEST), f"--max-blocks={equal}", f"--nccl-blocks={equal}"

        cases = [("ordinary", by_case[size, "ordinary", False]) for size in SMALL]
        for result, (_, dependent) in zip(independent, list(cases), strict=True):
            cases.append(("dependent launch off", {**result, "nccl_microseconds": dependent["nccl_microseconds"]}))
        cases += [("symmetric", by_case[size, "symmetric", False]) for size in LARGER]
        cases.append(("equal blocks", self.bench("equal", "all-reduce", *options)[0]))
        cases.append(("cap lifted", by_case[LARGEST, "symmetric", True]))
        cases.append(("ordinary", by_case[LARGEST, "ordinary", True]))
        rows: Rows = []
        for label, result in cases:
            times = result["microseconds"], result["nccl_microseconds"], torch.get(result["bytes"])
            rows.append([self.ranks, readable(result["bytes"]), label, how(result), *times, against(*times)[2]])
        return rows

    def ordinary(self) -> Rows:
        """Both libraries on memory from cudaMalloc, with the same cap on blocks."""
        options = sizes(KIB, *LARGER, LARGEST), "--buffers=ordinary", "--max-blocks=256"
        return [
            [self.ranks, readable(it["bytes"]), *against(it["microseconds"], it["nccl_ordinary_microseconds"])]
            for it in self.bench("ordinary", "all-reduce", *options)
        ]

    def pinned(self) -> Rows:
        """Ordinary arrays on the GPU, and the workspace in host memory."""
        options = sizes(KIB, *LARGER, 8 * MIB, LARGEST), "--memory=pinned", "--buffers=ordinary", "--no-nccl"
        every = (self.bench(f"pinned-{name}", name, *options) for name in ("all-reduce", "all-gather"))
        return [
            [self.ranks, readable(reduced["bytes"]), how(reduced), reduced["microseconds"], gathered["microseconds"]]
            for reduced, gathered in zip(*every, strict=True)
        ]

    def engines(self) -> Rows:
        rows: Rows = []
        for result in self.launch("flashinfer"):
            finished = (it for it in result["peers"] if it["microseconds"])
            best = min(finished, key=lambda it: it["microseconds"], default=None)
            size = readable(result["bytes"])
            call = "all-reduce" if result["operation"] == "all_reduce" else "with RMSNorm"
            times = against(result["microseconds"], result["best_peer_microseconds"])
            rows.append([self.ranks, call, result["rows"], size, *times, best and f"{best['peer']}, {best['variant']}"])
        return rows

    def _on_both_memories(self, name: str) -> Results:
        return self.bench(name, name, "--max-blocks=256", sizes(*SHARDS), "--buffers=symmetric,ordinary")

    def collectives(self) -> Rows:
        """NCCL's best is the faster of its kernels and, where it has them, its collectives by copy engines."""
        rows: Rows = [[self.ranks, readable(size)] for size in SHARDS]
        for name in COLLECTIVES:
            ours = self._on_both_memories(name)
            theirs = list(ours)
            if name != "reduce-scatter":
                options = "--max-blocks=256", sizes(MIB, LARGEST)
                theirs += self.bench(f"{name}-engines", name, *options, setting="NCCL_CTA_POLICY=2")
            for row, symmetric, ordinary in zip(rows, ours[::2], ours[1::2], strict=True):
                nccl = [result["nccl_microseconds"] for result in theirs if result["bytes"] == symmetric["bytes"]]
                time, best, gain = against(symmetric["microseconds"], *nccl)
                row += [time, ordinary["microseconds"], best, gain]
        return rows

    def drop_in(self) -> Rows:
        """Its speed-up over NCCL for each call, and the most that it takes of the time of peerheap's own API."""
        every = []
        for name in DROP_IN_CALLS:
            ours = self.bench(f"drop-in-{name}", name, "--drop-in", sizes(*SHARDS), "--buffers=ordinary")
            every.append(zip(ours, self._on_both_memories(name)[::2], strict=True))
        rows: Rows = []
        time = "nccl_ordinary_microseconds"
        for size, *calls in zip(SHARDS, *every, strict=True):
            gains = [against(ours[time], theirs[time])[2] for ours, theirs in calls]
            rows.append([self.ranks, readable(size), *gains, max(it[time] / it["microseconds"] for it, _ in calls)])
        return rows

    def drop_in_start(self) -> Rows:
        wrapper = self.programs / "peerheap", "nccl", "--"
        ours = self.run("start-drop-in", *wrapper, *self.torchrun_command("nccl_start.py"))
        return [
            [it["what"], it["value"], theirs["value"]]
            for it, theirs in zip(ours, self.torchrun("start-nccl", "nccl_start.py"), strict=True)
        ]

    def halo(self) -> Rows:
        rows: Rows = []
        for result in self.bench("halo", "halo"):
            shape = result["case"]["shape"]
            label = f"{shape}, {readable(result['bytes'])}" if shape == "contiguous" else shape
            rows.append([label, *against(result["microseconds"], result["nccl_microseconds"])])
        return rows

    def messages(self) -> Rows:
        lifted = self.bench("messages-lifted", "send-recv", "--sizes=64M", "--max-blocks=64", "--no-nccl")
        rows: Rows = []
        for result in self.bench("messages", "send-recv") + [it for it in lifted if it["algorithm"] != "engine"]:
            ours, case = result["microseconds"], result["case"]
            times = *against(ours, result["nccl_microseconds"]), ours / case["copy_microseconds"]
            rows.append([case["shape"], readable(result["bytes"]), how(result), *times])
        return sorted(rows, key=lambda row: row[0] != "two-way")

    def experts(self) -> Rows:
        """Each peer is beside our own time of the same run."""
        composed = {it["tokens"]: it["microseconds"] for it in self.torchrun("composed-experts", "experts.py")}
        rows: Rows = []
        results = self.bench("experts", "experts", "--tokens=1,16,128,4096", "--max-blocks=256")
        for tokens, result in zip((1, 16, 128, 4096), results, strict=True):
            ours, copies, both = result["microseconds"], result["case"]["copy_microseconds"], composed.get(tokens)
            theirs = against(both["fused"], both["composed"])[1:] if both else [None, None]
            rows.append([self.ranks, tokens, ours, copies, ours / copies, *theirs])
        return rows

    def expert_engines(self) -> Rows:
        if self.ranks > MOST_FOR_FLASHINFER_EXPERTS:
            return []
        return [
            [
                self.ranks,
                it["tokens"],
                *against(it["microseconds"], it["peer_microseconds"]),
                it["peer_alone_microseconds"],
            ]
            for it in self.launch("flashinfer-experts")
        ]

    def heat(self) -> Rows:
        return [[self.ranks, *against(it["microseconds"], it["nccl_microseconds"])] for it in self.launch("heat")]

    def pipeline(self) -> Rows:
        figures = "call", "milliseconds", "milliseconds_with_sync", "host_microseconds_an_exchange"
        return [[result[name] for name in figures] for result in self.torchrun("pipeline", "pipeline_step.py")]

    def beside_matmul(self) -> Rows:
        rows: Rows = []
        for queues in (8, 1):
            setting = f"CUDA_DEVICE_MAX_CONNECTIONS={queues}"
            results = self.torchrun(f"beside-matmul-{queues}", "send_beside_matmul.py", setting=setting)
            alone, *others = (result["milliseconds"] for result in results)
            rows.append([queues, alone, *(f"{time:.2f}, or {time / alone - 1:+.0%}" for time in others)])
        return rows

    def _to_one_device(self, kind: str) -> Results:
        return [it for it in self.run("to-one-device", self.programs / "bench-to-one-device") if kind in it]

    def merges(self) -> Rows:
        rows: Rows = []
        for result in self._to_one_device("merge"):
            ours, copy, each = (result[f"{way}microseconds"] for way in ("", "copy_", "memcpy_2d_"))
            rows.append([result["merge"], ours, copy, f"{copy / ours:.0%}", each, each / ours])
        return rows

    def access_checks(self) -> Rows:
        return [[result["check"], result["microseconds"]] for result in self._to_one_device("check")]

    def overheads(self) -> Rows:
        return [[result["what"], result["value"], result["unit"]] for result in self.launch("overheads")]

    def mpi(self) -> Rows:
        """Medians of five launches, since one can have its processes badly placed. Shows every third size."""
        command = "mpirun", "-n", self.ranks, self.programs / "bench-mpi-all-reduce"
        rows: Rows = []
        for runs in list(zip(*(self.run(f"mpi-{launch}", *command) for launch in range(5)), strict=True))[::3]:
            times = (median(run[name] for run in runs) for name in ("microseconds", "mpi_microseconds"))
            rows.append([readable(runs[0]["bytes"]), *against(*times)])
        return rows

    def nccl_memory(self) -> Rows:
        rows: Rows = []
        for name in ("all-reduce", *COLLECTIVES, "halo"):
            options = "--no-nccl", sizes(KIB, MIB)
            both = [self.bench(f"{name}-on-{kind}", name, *options, f"--memory={kind}") for kind in ("cuda", "nccl")]
            for cuda, nccl in zip(*both, strict=True):
                rows.append([name, readable(cuda["bytes"]), *against(cuda["microseconds"], nccl["microseconds"])])
        return rows

    def machines(self) -> Rows:
        """Two that are joined by loopback."""
        halves = f"--machines={self.ranks // 2},{self.ranks - self.ranks // 2}"
        each = sizes(*SMALL, 32 * KIB, 64 * KIB, *LARGER, 4 * MIB, LARGEST)
        return [
            [readable(result["bytes"]), *against(result["microseconds"], result["nccl_microseconds"])]
            for result in self.bench("machines", "all-reduce", each, halves)
        ]

    def python(self) -> Rows:
        """The package's figures, beside that of C++ for the same call."""
        native = self.bench("native", "all-reduce", sizes(KIB), "--buffers=ordinary", "--no-nccl")[0]
        times: dict[str, list[object]] = {}
        for result in self.torchrun("python", "python_all_reduce.py"):
            cells = times.setdefault(result["call"], [None, None])
            cells[result["measure"] == "in a graph"] = result["microseconds"]
        times["peerheap::all_reduce in C++"] = [None, native["microseconds"]]
        return [[call, *cells] for call, cells in times.items()]

    def rms_norm(self) -> Rows:
        rows: Rows = []
        for result in self.torchrun("rms-norm", "rms_norm.py"):
            times, gain = result["microseconds"], result["speed_up"]
            rows.append([self.ranks, result["rows"], times["fused"], times["unfused"], times["fused"] * gain, gain])
        return rows

    def late_rank(self) -> Rows:
        rows: Rows = []
        for result in self.torchrun("late-rank", "late_rank.py"):
            case, added = (readable(result["bytes"]), result["delay_microseconds"]), result["microseconds"]
            rows.append([self.ranks, *case, added["peerheap"], added.get("nccl")])
        return rows

    def decode(self) -> Rows:
        return [[it["way"], it["microseconds"], it["added"]] for it in self.torchrun("decode", "decode.py")]

    def process_group(self) -> Rows:
        rows: Rows = []
        for result in self.torchrun("process-group", "process_group.py"):
            times = result["microseconds"]
            rows.append([readable(result["bytes"]), *against(times["peerheap"], times["gloo"]), times.get("nothing")])
        return rows

    def torch_calls(self) -> Rows:
        by_size: dict[int, list[object]] = {}
        for result in self.torchrun("torch-calls", "torch_jobs.py", "calls", setting=USUAL_QUEUES):
            times = result["microseconds"]
            cells = by_size.setdefault(result["bytes"], [self.ranks, readable(result["bytes"])])
            cells += [times["peerheap"], times.get("nccl")]
        return list(by_size.values())

    def torch_training(self) -> Rows:
        rows: Rows = []
        for result in self.torchrun("torch-training", "torch_jobs.py", "training", setting=USUAL_QUEUES):
            milliseconds = {name: time / 1000 for name, time in result["microseconds"].items()}
            rows.append([self.ranks, result["step"], *against(milliseconds["peerheap"], milliseconds.get("nccl"))])
        return rows

    def overlap(self) -> Rows:
        rows: Rows = []
        cases = {"pinned": f"--timeline={self.folder / 'timeline.svg'}", "cuda": "--rows=512,1024,2048,4096,8192"}
        for memory, option in cases.items():
            options = f"--memory={memory}", option
            for result in self.torchrun(f"overlap-{memory}", "overlap.py", *options, setting=USUAL_QUEUES):
                ways = "fused", "unfused", "torch", "triton", "collective", "matmul"
                # Within one GPU there is no link to hide.
                hidden = f"{result['hidden']:.0%}" if memory == "pinned" else None
                rows.append(
                    [memory, result["operation"], result["rows"], *map(result["microseconds"].get, ways), hidden]
                )
        return rows
