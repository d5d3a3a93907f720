"""DySample and ASFF's fusion on tensors that lie far apart, on another GPU, or behind a side stream."""

import pytest
import torch

from fastuav.ops.asff import asff_fuse
from fastuav.ops.dispatch import use_backend
from fastuav.ops.dysample import dysample
from tests.support.compare import assert_close
from tests.support.maps import result_and_gradients


def upsample_and_fuse(x):
    weight = torch.linspace(-1, 1, 32, device=x.device).view(8, 4, 1, 1)
    return dysample(x, weight, 5 * weight[:, 0, 0, 0], groups=1)[..., ::2, ::2] + asff_fuse([x, -x], x[:, :2])


def check(x):
    with use_backend("triton"):
        actual = result_and_gradients(upsample_and_fuse, [x], [], x)
    with use_backend("reference"):
        expected = result_and_gradients(upsample_and_fuse, [x.double().cpu()], [], x.double().cpu())
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.device == x.device
        assert_close(ours, theirs)


def test_pixels_more_than_2_to_the_31_elements_apart(device):
    """On a CPU, only the pages that hold the three pixels are ever touched."""
    storage = torch.empty(2**31 + 4, dtype=torch.float16, device=device)
    check(storage.as_strided((1, 4, 1, 3), (1, 1, 1, 2**30)).copy_(torch.randn(1, 4, 1, 3)))


@pytest.mark.gpu
def test_a_side_stream_orders_the_kernels_after_its_own_work():
    x = torch.zeros(2, 4, 9, 9, device="cuda")
    check(torch.randn_like(x))  # compiles, which would outlast the sleep
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        check(x.normal_())


@pytest.mark.gpu
def test_a_tensor_on_a_gpu_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    with torch.cuda.device(0):
        check(torch.randn(2, 4, 9, 9, device="cuda:1"))
