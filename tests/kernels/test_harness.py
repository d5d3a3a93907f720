"""The harness patches private names of Triton. Each check must still catch a fault that is planted here."""

import subprocess
import sys

import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def _copy(source_ptr, target_ptr, read_shift, write_shift, ATOMIC: tl.constexpr):
    at = tl.arange(0, 8)
    values = tl.load(source_ptr + at + read_shift).to(tl.float32)
    if ATOMIC:
        tl.atomic_add(target_ptr + at + write_shift, values)
    else:
        tl.store(target_ptr + at + write_shift, values)


@pytest.fixture
def interpreter(device):
    if device.type != "cpu":
        pytest.skip("the kernels run on the GPU here")


@pytest.mark.parametrize("fault", [(1, 0, False), (-1, 0, False), (0, 1, False), (0, 1, True)])
def test_one_element_out_of_bounds_is_caught(interpreter, fault):
    source, target = torch.ones(24)[8:16], torch.zeros(24)[8:16]
    with pytest.raises(Exception, match="out of bounds"):
        _copy[(1,)](source, target, *fault)


def test_bfloat16_is_rounded_and_not_cut(interpreter):
    source, target = torch.full((8,), 1.007), torch.zeros(8, dtype=torch.bfloat16)
    _copy[(1,)](source, target, 0, 0, False)
    assert torch.equal(target, source.bfloat16())


GREEDY = """
import torch, triton, triton.language as tl
from tests.support.compiler import compile_only, resources

@triton.jit
def greedy(x_ptr, N: tl.constexpr):
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    x = tl.load(x_ptr + at)
    tl.store(x_ptr + at, tl.dot(x, x))

with compile_only(86) as built:
    greedy[(1,)](torch.empty(1, dtype=torch.float16, device="meta"), 256, num_warps=8)
cost = resources(built[0])
assert cost["shared"] > 99 * 1024 and cost["spilled"] > 0, cost
"""


def test_shared_memory_and_spills_are_seen(tmp_path, pytestconfig, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    (tmp_path / "greedy.py").write_text(GREEDY)
    done = subprocess.run([sys.executable, tmp_path / "greedy.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
