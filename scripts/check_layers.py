"""Checks that each part of the library uses only what lies below it. docs/architecture.md has the layers.

To show that each rule can fail, it is also run on sources that break it.
"""

import ast
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

Sources = Mapping[str, str]

# Each may use those before it.
LAYERS = ("include", "base", "bootstrap", "kernel", "exec", "nccl", "memory", "peer", "tuning", "runtime", "ops/common")

# Each may use all layers, and the features that it names.
FEATURES: dict[str, tuple[str, ...]] = {
    "exchange": (),
    "reduce_scatter": (),
    "all_reduce": ("exchange", "reduce_scatter"),
    "rms_norm": ("all_reduce",),
    "one_sided": (),
    "local": (),
    "p2p": ("one_sided",),
    "experts": (),
    "halo": (),
    "overlap": ("exchange", "reduce_scatter", "p2p"),
    "multi_gpu": (),
}

# What a kernel may include beside its own folder.
FOR_KERNELS = re.compile(r"src/(kernel|base)/\w+\.hpp|include/peerheap/(device/.*|data_type|limits|reduce_op)\.hpp")

# `import peerheap` must not import PyTorch through these.
SUBPACKAGES = ("torch", "triton", "pipeline", "compat")


def part_of(path: str) -> str:
    folders = PurePosixPath(path).parts
    return "include" if folders[0] == "include" else "/".join(folders[1 : 3 if folders[1] == "ops" else 2])


def usable_by(part: str) -> tuple[str, ...] | None:
    if part == "capi":
        return ("include", "base", part)  # so it can do nothing that the C++ API cannot
    if part in LAYERS:
        return LAYERS[: LAYERS.index(part) + 1]
    below = FEATURES.get(part.removeprefix("ops/"))
    return None if below is None else (*LAYERS, part, *(f"ops/{feature}" for feature in below))


def includes(source: str) -> list[str]:
    names = re.findall(r'^\s*#\s*include "([^"]+)"', source, re.MULTILINE)
    return [f"include/{name}" if name.startswith("peerheap/") else f"src/{name}" for name in names]


def layer_faults(sources: Sources) -> Iterator[str]:
    for path in (
        path for path in sources if path.endswith(("pp", ".cu", ".h")) and path.startswith(("src/", "include/"))
    ):
        usable = usable_by(part_of(path))
        if usable is None:
            yield f"{path} is in no layer; add its folder to {Path(__file__).name}"
            continue
        for header in includes(sources[path]):
            if header not in sources:
                yield f"{path} includes {header}, which does not exist; name a header by its path from src/"
            elif part_of(header) not in usable:
                yield f"{path} includes {header}, and {part_of(path)} may not use {part_of(header)}"


def kernel_faults(sources: Sources) -> Iterator[str]:
    reached = [path for path in sources if path.endswith("/kernels.hpp")]
    for path in reached:
        for header in includes(sources.get(path, "")):
            if part_of(header) != part_of(path) and not FOR_KERNELS.fullmatch(header):
                yield f"{path} is compiled into kernels, and includes {header}"
            elif header not in reached:
                reached.append(header)


def import_faults(sources: Sources) -> Iterator[str]:
    for path in (path for path in sources if re.fullmatch(r"python/peerheap/\w+\.py", path)):
        for node in ast.walk(ast.parse(sources[path])):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            parents = ["peerheap" * node.level, node.module or ""] if isinstance(node, ast.ImportFrom) else []
            for name in (".".join(filter(None, [*parents, alias.name])) for alias in node.names):
                if any(f"{name}.".startswith(f"peerheap.{subpackage}.") for subpackage in SUBPACKAGES):
                    yield f"{path} imports {name}"


def adapter_faults(sources: Sources) -> Iterator[str]:
    for path in (path for path in sources if path.startswith("adapters/")):
        for name in re.findall(r'^\s*#\s*include (?:"|<(?=peerheap))([^">]+)', sources[path], re.MULTILINE):
            if name != "peerheap/peerheap.h" and str(PurePosixPath(path).parent / name) not in sources:
                yield f"{path} includes {name}, and an adapter may use only the C API"


def faults(sources: Sources) -> list[str]:
    return [*layer_faults(sources), *kernel_faults(sources), *import_faults(sources), *adapter_faults(sources)]


BREAKAGES = {
    "src/exec/executor.hpp": '#include "memory/backend.hpp"',
    "src/exec/task.hpp": '#include "../memory/backend.hpp"',
    "src/runtime/context.hpp": '#include "ops/p2p/messenger.hpp"',
    "src/ops/exchange/exchange.cpp": '#include "ops/overlap/progress.hpp"',
    "src/ops/all_reduce/push.hpp": '#include "exec/task.hpp"',
    "src/capi/call.hpp": '#include "runtime/context.hpp"',
    "src/ops/unlisted/unlisted.cpp": "",
    "include/peerheap/halo.hpp": '#include "base/text.hpp"',
    "adapters/torch/c10d/errors.hpp": "#include <peerheap/errors.hpp>",
    "adapters/torch/c10d/work.cpp": '#include "runtime/context.hpp"',
    "python/peerheap/_join.py": "def late():\n    from peerheap.torch import _registry",
    "python/peerheap/_halo.py": "from . import torch",
}


def main() -> int:
    root = Path(__file__).parents[1]
    patterns = "src/**/*", "include/**/*", "adapters/**/*", "python/peerheap/*.py"
    files = (file for pattern in patterns for file in root.glob(pattern))
    sources = {file.relative_to(root).as_posix(): file.read_text() for file in files if file.is_file()}
    found = faults(sources)
    for path, line in BREAKAGES.items():
        if not found and not faults({**sources, path: f"{sources.get(path, '')}\n{line}\n"}):
            found.append(f"the check misses {line!r} in {path}")
    print("\n".join(found) or f"{len(sources)} files keep to their layers")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
