import functools
import os
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings

from groups import in_group  # noqa: F401 (a fixture)
from ranks import Ranks

os.environ["PEERHEAP_TUNING"] = "none"
# With it, `print` writes each word by itself, and the lines of ranks that share a pipe get mixed.
os.environ.pop("PYTHONUNBUFFERED", None)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25 if os.environ.get("PEERHEAP_TEST_NEEDS_GPU") else 150,  # an example sets up a communicator
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@functools.cache
def why_no_gpu():
    """Asked of another process, so that this one stays free of CUDA."""
    probe = "import peerheap; peerheap.init('cuda')"
    outcome = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True)
    return outcome.stderr.splitlines()[-1].split(": ")[-1] if outcome.returncode else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and why_no_gpu():
        if os.environ.get("PEERHEAP_TEST_NEEDS_GPU"):
            pytest.fail(why_no_gpu())
        pytest.skip(why_no_gpu())


@pytest.fixture(scope="session")
def fake_nccl():
    if "PEERHEAP_FAKE_NCCL" not in os.environ:
        pytest.skip("PEERHEAP_FAKE_NCCL does not name libfake-nccl.so")
    return {"PEERHEAP_NCCL_LIBRARY": os.environ["PEERHEAP_FAKE_NCCL"]}


@pytest.fixture(scope="session")
def cpu_ranks():
    ranks = Ranks("host", TRITON_INTERPRET="1")
    yield ranks
    ranks.close()


@pytest.fixture(scope="session")
def gpu_ranks():
    ranks = Ranks("cuda", CUDA_DEVICE_MAX_CONNECTIONS="8")  # the default, except under MPS
    yield ranks
    ranks.close()


@pytest.fixture(params=["host", *(pytest.param(memory, marks=pytest.mark.gpu) for memory in ("cuda", "pinned"))])
def ranks(request):
    """On each kind of memory."""
    workers = request.getfixturevalue("cpu_ranks" if request.param == "host" else "gpu_ranks")
    return functools.partial(workers, memory=request.param)


@pytest.fixture(params=["aot_eager", "inductor", "reduce-overhead"])
def options(request, ranks):
    """For torch.compile."""
    if request.param != "reduce-overhead":
        return {"backend": request.param}
    if ranks.keywords["memory"] == "host":
        pytest.skip("CUDA graphs need a GPU")
    return {"mode": request.param}
