"""Which processor a communicator takes, and what it says when CUDA fails."""

import sys
from types import SimpleNamespace

import pytest

import peerheap
from peerheap import _join
from programs import launch, lines_of, run

INFO = (sys.executable, "-m", "peerheap", "info")


def test_a_driver_that_cannot_start_is_an_error_and_not_the_cpu(tmp_path):
    if "built without CUDA" in run(*INFO)[1]:
        pytest.skip("this build has no CUDA")
    (tmp_path / "old.cpp").write_text('extern "C" int cuDriverGetVersion(int* v) { *v = 11040; return 0; }')
    assert run("c++", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", tmp_path / "old.cpp") == (0, "")
    status, output = launch(2, "peerheap.init()", "--keep-going", LD_LIBRARY_PATH=tmp_path)
    assert status != 0 and output.count("CUDA cannot start: CUDA driver version is insufficient") == 2, output
    assert lines_of(1, "say(peerheap.init('cpu').device)", LD_LIBRARY_PATH=tmp_path) == ["cpu"]
    status, output = run("env", f"LD_LIBRARY_PATH={tmp_path}", *INFO)
    assert status == 0 and "none: CUDA cannot start" in output, output


def test_no_device_means_the_cpu():
    assert lines_of(1, "say(peerheap.init().device)", CUDA_VISIBLE_DEVICES="", PYTHONWARNINGS="ignore") == ["cpu"]


@pytest.mark.parametrize(("current", "used", "chosen"), [(0, False, None), (0, True, 0), (3, False, 3)])
def test_pytorchs_gpu_0_counts_only_once_it_is_used(monkeypatch, current, used, chosen):
    cuda = SimpleNamespace(is_initialized=lambda: True, current_device=lambda: current)
    private = SimpleNamespace(_cuda_hasPrimaryContext=lambda _: used)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda, _C=private))
    assert _join.chosen_gpu() == chosen


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("call", "chosen"), [("cuda.get_device_name()", None), ("cuda.set_device(0)", 0), ("ones(1, device='cuda')", 0)]
)
def test_asking_for_a_gpus_name_is_not_choosing_it(call, chosen):
    assert lines_of(1, f"import torch; torch.{call}; say(peerheap._join.chosen_gpu())") == [str(chosen)]


@pytest.mark.gpu
@pytest.mark.parametrize("memory", ["cuda", "pinned"])
def test_cupy_gets_a_view_of_a_peers_copy_or_a_refusal(gpu_ranks, memory):
    def work(comm):
        import cupy
        import torch

        buffer = comm.empty(3, "float32")
        forms = (buffer, torch.from_dlpack(buffer), cupy.from_dlpack(buffer))
        for index, form in enumerate(forms):
            theirs = comm.peer(form, 1 - comm.rank)
            # Pinned memory stands for another GPU's here: CUDA does not say that it lies on this one.
            assert hasattr(theirs, "__cuda_array_interface__") == (memory == "cuda" or index == 2)
            cupy.asarray(theirs)[index] = 10 * comm.rank + index
            if memory == "pinned" and index < 2:
                with pytest.MonkeyPatch.context() as patch, pytest.raises(peerheap.InvalidArgument, match="would copy"):
                    patch.setattr(cupy.cuda, "get_device_id", lambda: 1)
                    cupy.asarray(theirs)
        comm.barrier()
        comm.synchronize()
        return forms[1].tolist(), type(comm.peer(forms[1], 0) + 1) is torch.Tensor

    assert gpu_ranks(2, work, memory=memory) == [([10, 11, 12], True), ([0, 1, 2], True)]
