import os

import pytest
import torch

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def device():
    """Where kernels run: the GPU, or else the CPU through Triton's interpreter, with every address checked."""
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        # TF32 would round the float32 convolutions around a kernel to ten bits.
        torch.backends.cudnn.allow_tf32 = False
        return torch.device("cuda")
    from tests.support.interpreter import harden

    harden()
    return torch.device("cpu")
