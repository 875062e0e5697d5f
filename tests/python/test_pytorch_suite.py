"""PyTorch's own `distributed_test`, from the installed package, on the "peerheap" back end."""

import json
import sys
from pathlib import Path

import pytest

from programs import run

# The tests that expect something of one back end in particular.
SPECIFIC = {
    "test_get_backend": "it compares the back end's name with Gloo's or NCCL's",
    "test_ddp_profiling_execution_trace": "likewise",
    "test_ddp_logging_data_cpu": 'likewise, and DDP logs the name of any back end from outside PyTorch as "custom"',
    "test_barrier_timeout_(global|group|full_group)": "it expects the words of Gloo's error",
    "test_monitored_barrier_gloo_rank_0_timeout": "likewise",
    "test_monitored_barrier_(gloo|gloo_subgroup|failure_order|wait_all_ranks)": "likewise, and 2.11 allows only Gloo",
}

# These cannot run on ranks that share a GPU.
NEED_A_GPU_EACH = {
    "test_ddp_(device|logging_data_gpu)": "it compares a GPU's number with the rank",
    "test_ddp_hook_parity_allreduce_process_group": "it takes the GPUs' numbers for ranks",
    "test_average_parameters|test_nccl_high_priority_stream": "it makes a group of NCCL's",
    "test_monitored_barrier_allreduce_hang.*": "likewise",
}


def outcomes_of(ranks, written_for, folder, left_out):
    launch = sys.executable, "-m", "peerheap", "launch", "--keep-going", "-n", str(ranks), "--"
    program = sys.executable, Path(__file__).with_name("pytorch_suite.py"), "peerheap", written_for, folder
    status, output = run("env", "OMP_NUM_THREADS=1", *launch, *program, f"(?!({'|'.join(left_out)})$).*", timeout=1500)
    assert status == 0, output[-5000:]
    outcomes = json.loads((folder / "outcomes.json").read_text())["outcomes"]
    failed = {name: text for name, text in outcomes.items() if text not in ("passed", "skipped")}
    assert not failed, "\n".join(f"{name}: {text}" for name, text in failed.items())
    return [name for name, text in outcomes.items() if text == "passed"]


def test_gloos_tests_pass_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert len(outcomes_of(3, "gloo", tmp_path, SPECIFIC)) >= 80


@pytest.mark.gpu
@pytest.mark.timeout(1600)
@pytest.mark.parametrize("written_for", ["gloo", "nccl"])
def test_the_cuda_tests_pass(tmp_path, written_for):
    assert len(outcomes_of(2, written_for, tmp_path, SPECIFIC | NEED_A_GPU_EACH)) >= 100
