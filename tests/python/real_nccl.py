import os

import pytest
import torch


def real_nccl(ranks):
    """Skips the test unless NCCL can run so many ranks here. It needs no settings from the test."""
    if torch.cuda.device_count() < ranks and not os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE"):
        pytest.skip("ranks that share a GPU need NCCL 2.30: run `tests/gpu-suite BIN python-nccl`")
    return {}
