"""Runs the benchmark programs with one number of ranks, and keeps their JSON."""

import json
import subprocess
from pathlib import Path
from typing import Any

Results = list[dict[str, Any]]


class Runner:
    def __init__(self, programs: Path, folder: Path, ranks: int, reuse: bool) -> None:
        self.programs, self.folder, self.ranks, self.reuse = programs, folder, ranks, reuse
        self._fresh: set[str] = set()

    def run(self, name: str, *command: object, setting: str = "") -> Results:
        """The results of a command, which runs once however many tables need it. `setting` is its environment."""
        saved = self.folder / f"{name}-{self.ranks}.json"
        if name not in self._fresh and not (self.reuse and saved.exists()):
            words = ["env", *setting.split(), *map(str, command)]
            output = subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True).stdout
            report, _ = json.JSONDecoder().raw_decode(output, max(output.find("{"), 0))  # Gloo and NCCL print too
            saved.write_text(json.dumps(report, indent=2) + "\n")
            self._fresh.add(name)
        results: Results = json.loads(saved.read_text())["results"]
        return results

    def bench(self, name: str, operation: str, *options: str, setting: str = "") -> Results:
        command = self.programs / "peerheap", "bench", operation, "--json", f"--ranks={self.ranks}"
        return self.run(name, *command, *options, setting=setting)

    def launch(self, name: str) -> Results:
        command = self.programs / "peerheap", "launch", "-n", self.ranks, "--", self.programs / f"bench-{name}"
        return self.run(name, *command)

    def torchrun_command(self, script: str) -> list[object]:
        return ["torchrun", "--standalone", f"--nproc-per-node={self.ranks}", Path(__file__).with_name(script)]

    def torchrun(self, name: str, script: str, *options: str, setting: str = "") -> Results:
        return self.run(name, *self.torchrun_command(script), *options, setting=setting)
