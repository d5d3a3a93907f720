"""`pytest --benchmark`. To add an op, write a bench_<op>.py whose tests call the `compare` fixture once.

Each such test runs once for each contender, so `-k "not compiled"` leaves torch.compile out.
"""

import os
import shutil
import statistics

import pytest
import torch

from benchmarks import measure, report
from fastuav.ops.dispatch import use_backend

ROWS = pytest.StashKey[dict]()


def pytest_configure(config):
    config.stash[ROWS] = {}
    config.option.benchmark_quiet = True  # our table takes the place of pytest-benchmark's


def pytest_terminal_summary(terminalreporter, config):
    if rows := [report.with_ratios(row) for row in config.stash[ROWS].values()]:
        machine = measure.environment()
        terminalreporter.section("benchmarks")
        terminalreporter.write(report.table(rows, machine))
        terminalreporter.line(f"Saved as {report.save(rows, machine, config.rootpath / '.benchmarks')}")


@pytest.fixture(params=report.CONTENDERS)
def compare(request):
    """`compare(case, ours, plain, inputs, parameters)` times the forward and backward pass of one contender.

    `ours(*inputs)` and `plain(*inputs)` each return one tensor. Gradients are taken by the `parameters` and by the
    inputs that require one. Unless `minimal_bytes` says otherwise, an op must at least read those twice and write their
    gradients, and write its result and read that one's gradient.
    """
    contender = request.param
    if contender == "compiled" and not measure.ON_GPU and not shutil.which(os.environ.get("CXX", "g++")):
        pytest.skip("torch.compile needs a C++ compiler on a CPU")
    torch.manual_seed(0)

    def run(case, ours, plain, inputs, parameters=(), minimal_bytes=None):
        function = plain if contender in ("plain", "compiled") else ours
        if contender == "compiled":
            torch.compiler.reset()  # or the limit on recompiling would send later shapes back to eager mode
            function = torch.compile(plain, dynamic=False)
        leaves = [x for x in (*inputs, *parameters) if torch.is_tensor(x) and x.requires_grad]

        def forward():
            with torch.autocast(measure.DEVICE.type, measure.DTYPE, enabled=measure.ON_GPU, cache_enabled=False):
                return function(*inputs)

        def step():
            torch.autograd.grad(forward(), leaves, grad)

        with use_backend(("triton" if measure.ON_GPU else "auto") if function is ours else "reference"):
            grad = torch.randn_like(forward())
            samples = measure.sample_seconds(measure.as_cuda_graph(step) if contender == "graphed" else step)
            peak = measure.peak_bytes(step)

        row = request.config.stash[ROWS].setdefault(case, {"case": case, "seconds": {}, "peak_bytes": {}})
        row["seconds"][contender], row["peak_bytes"][contender] = statistics.median(samples), peak
        if contender == "fastuav":
            row["minimal_bytes"] = minimal_bytes or 3 * sum(x.nbytes for x in leaves) + 2 * grad.nbytes
            row["copy_seconds"] = measure.copy_seconds(row["minimal_bytes"])
        _record(request, case, samples, peak)

    return run


def _record(request, case, samples, peak):
    """Replay the samples to pytest-benchmark on a clock of their own, so that its options to save and compare work."""
    ticks = [0.0]
    request.applymarker(pytest.mark.benchmark(group=case, timer=lambda: ticks[-1]))
    benchmark = request.getfixturevalue("benchmark")
    benchmark.extra_info.update(device=measure.DEVICE.type, peak_bytes=peak)
    benchmark.pedantic(lambda: ticks.append(ticks[-1] + samples[(len(ticks) - 1) % len(samples)]), rounds=len(samples))
