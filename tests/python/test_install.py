"""pip installs into a fresh environment, which is then used away from the sources. They need a package index."""

import os
import shutil
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from programs import run

ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]

# Speed is not tested here.
QUICKLY = "-DCMAKE_CXX_FLAGS_RELEASE=-O0 -DCMAKE_CUDA_ARCHITECTURES=90-virtual -DCMAKE_UNITY_BUILD=ON"

PROGRAM = """
import ctypes, peerheap
comm = peerheap.init("cpu")
x = comm.empty((), "int32")
value = ctypes.c_int32.from_address(x.__array_interface__["data"][0])
value.value = comm.rank + 1
comm.all_reduce(x)
print(f"sum {value.value} from {peerheap.__file__}")
"""

TORCH_PROGRAM = """
import torch, torch.distributed as dist
from importlib.metadata import entry_points
entry_points(group="torch.distributed.backends")["peerheap"].load()()  # as releases that have such entry points do
dist.init_process_group("peerheap")
x = torch.ones(1)
dist.all_reduce(x)
print(f"sum {x.item()}")
"""


@pytest.fixture
def shell(tmp_path):
    """Runs a command in a fresh virtual environment, and gives its output."""
    assert run(sys.executable, "-m", "venv", tmp_path / "venv") == (0, "")
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "LD_LIBRARY_PATH")}
    environment["PATH"] = f"{tmp_path}/venv/bin:{environment['PATH']}"

    def checked(*command, **settings):
        status, output = run(*command, cwd=tmp_path, env=environment | settings, timeout=1700)
        assert status == 0, output
        return output

    return checked


@pytest.fixture
def repository(tmp_path, shell):
    """The working tree as it is now, committed to a repository of its own."""
    status, listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    if status != 0:
        pytest.skip("this is no git checkout")
    copy = tmp_path / "source"
    for name in listing.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    for arguments in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All"]):
        shell("git", "-C", copy, *arguments)
    return copy


def check_installation(shell, tmp_path):
    """Gives what `peerheap info` says."""
    shutil.rmtree(tmp_path / "source")
    assert (
        shell("peerheap", "launch", "-n", "2", "--", "python", "-c", PROGRAM).count(f"sum 3 from {tmp_path}/venv/") == 2
    )
    assert "Every run's result was checked" in shell("peerheap", "bench", "all-reduce", "--memory=host", "--sizes=1K")
    assert f"{tmp_path}/venv/" in shell("peerheap", "nccl", "--", "grep", "libnccl.so.2", "/proc/self/maps")
    return shell("peerheap", "info")


def test_a_wheel_with_cuda_if_there_is_a_toolkit(shell, repository, tmp_path):
    shell("pip", "wheel", "--no-deps", "--wheel-dir=wheels", repository, CMAKE_ARGS=QUICKLY)
    [wheel] = (tmp_path / "wheels").iterdir()
    names = zipfile.ZipFile(wheel).namelist()
    assert {"peerheap/py.typed", "peerheap/_core.pyi", "peerheap/adapters/torch/symmetric_memory.cpp"} <= set(names)
    assert all(name.startswith("peerheap") for name in names)

    shell("pip", "install", "--no-index", wheel)
    info = check_installation(shell, tmp_path)
    assert "host    usable" in info
    assert not (shutil.which("nvcc") and "built without CUDA" in info)

    # As for a container image: the back ends are compiled once, and later runs have no compiler and no cache.
    with_torch = {"PYTHONPATH": str(Path(find_spec("torch").origin).parents[1])}
    assert shell("python", "-m", "peerheap.torch", **with_torch).count(f"{tmp_path}/venv/") == 4
    launch = "peerheap", "launch", "-n", "2", "--", "python", "-c", TORCH_PROGRAM
    assert shell(*launch, **with_torch, CXX="false", XDG_CACHE_HOME="/dev/null").count("sum 2.0") == 2


def test_a_git_url_without_a_toolkit(shell, repository, tmp_path):
    shell(
        "pip",
        "install",
        f"git+{repository.as_uri()}",
        CMAKE_ARGS=f"{QUICKLY} -DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON",
    )
    info = check_installation(shell, tmp_path)
    assert "host    usable" in info
    assert "built without CUDA" in info
