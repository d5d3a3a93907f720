import os
import re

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


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keep what the library remembers out of the user's cache."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def kernel_names(pytestconfig):
    sources = "".join(path.read_text(encoding="utf-8") for path in (pytestconfig.rootpath / "kernels").glob("*.py"))
    return set(re.findall(r"^def (_\w+_kernel)\(", sources, re.MULTILINE))


def pytest_terminal_summary(terminalreporter):
    reports = [report for outcome in ("passed", "failed") for report in terminalreporter.getreports(outcome)]
    if notes := sorted(value for report in reports for name, value in report.user_properties if name == "note"):
        terminalreporter.section("kernel builds")
        terminalreporter.line("\n".join(notes))
