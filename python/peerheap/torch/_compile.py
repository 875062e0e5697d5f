"""Compiles the adapters for the PyTorch that is installed, once. PyTorch's C++ classes differ between its releases."""

import fcntl
import hashlib
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from peerheap import _core
from peerheap._errors import Error

PACKAGE = Path(_core.__file__).parent
AHEAD_OF_TIME = PACKAGE / "compiled"
_SOURCES = PACKAGE / "adapters" / "torch"
_TORCH = Path(torch.__file__).parent
# Asked here, since sysconfig can answer None to a thread while another makes its first call.
_ABI = f"{torch.__version__} {torch.version.git_version} {sysconfig.get_platform()}{sysconfig.get_config_var('SOABI')}"


@dataclass(frozen=True)
class Adapter:
    name: str
    purpose: str
    files: str  # a pattern, without the suffix
    libraries: tuple[str, ...] = ()

    def _file_name(self) -> str:
        recipe = hashlib.sha256(_ABI.encode())
        for source in [*sorted(_SOURCES.glob(f"{self.files}.?pp")), PACKAGE / "include" / "peerheap" / "peerheap.h"]:
            recipe.update(source.read_bytes())
        return f"{self.name}-{recipe.hexdigest()[:16]}.so"

    def _cannot(self, why: str) -> Error:
        return Error(
            f"{self.purpose} needs a part of peerheap that is compiled for PyTorch {torch.__version__}, and that "
            f"failed: {why}\nIt needs a C++20 compiler, which CXX may name, Python's headers, and a folder to write "
            "to, which XDG_CACHE_HOME may. For a machine that lacks them, run `python -m peerheap.torch` where you "
            "build its image. All else in peerheap works without it."
        )

    def _compile(self, output: Path) -> None:
        # As one unit, since PyTorch's headers take most of the time.
        unit = "".join(
            f'#include "{file.relative_to(_SOURCES)}"\n' for file in sorted(_SOURCES.glob(f"{self.files}.cpp"))
        )
        command = [
            *shlex.split(os.environ.get("CXX") or "c++"),
            *("-std=c++20", "-O1", "-fPIC", "-shared", "-fvisibility=hidden", "-DNDEBUG", "-w"),
            f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
            *(f"-I{folder}" for folder in (_SOURCES, PACKAGE / "include", _TORCH / "include")),
            *(f"-I{sysconfig.get_path(name)}" for name in ("include", "platinclude")),
            *("-x", "c++", "-", f"-o{output}", f"-L{_TORCH / 'lib'}", f"-L{PACKAGE / 'lib'}"),
            *(f"-l{library}" for library in ("torch_cpu", "c10", *self.libraries)),
        ]
        outcome = subprocess.run(command, input=unit, capture_output=True, text=True, errors="replace", check=False)
        if outcome.returncode != 0:
            raise self._cannot(outcome.stderr[-2000:].strip() or f"the compiler's status is {outcome.returncode}")

    def build(self, folder: Path) -> Path:
        """Ranks that start together wait for the one that compiles."""
        target = folder / self._file_name()
        if target.exists():
            return target
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with target.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not target.exists():
                    notice = f"peerheap: compiling {self.purpose} for PyTorch {torch.__version__}, once, into {folder}"
                    print(f"{notice}. That takes about 40 s.", file=sys.stderr, flush=True)
                    with tempfile.TemporaryDirectory(dir=folder) as scratch:
                        self._compile(Path(scratch, target.name))
                        Path(scratch, target.name).replace(target)
        except (OSError, ValueError) as error:  # the second is for a CXX with an open quote
            raise self._cannot(str(error)) from error
        return target

    def library(self) -> Path:
        ready = AHEAD_OF_TIME / self._file_name()
        if ready.exists():
            return ready
        return self.build(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "peerheap")


BACKEND = Adapter("c10d", "the back end for torch.distributed", "c10d/*", ("peerheap-internal",))
SYMMETRIC_MEMORY = Adapter("symmetric", "the back end for PyTorch's symmetric memory", "symmetric_memory")
