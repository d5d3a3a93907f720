"""Measures one step, on the GPU if there is one: its time, its peak memory, and the machine that it ran on."""

import importlib.metadata
import itertools
import platform
import statistics
import time

import cpuinfo
import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
if not ON_GPU:
    DTYPE = torch.float32
else:
    DTYPE = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def sample_seconds(step):
    """The times of several warm runs. A GPU's are from CUDA events, with its cache emptied before each."""
    for _ in range(2):
        step()
    if ON_GPU:
        from triton.testing import do_bench

        return [milliseconds / 1e3 for milliseconds in do_bench(step, rep=200, return_mode="all")]
    samples = []
    while len(samples) < 5 or (sum(samples) < 1 and len(samples) < 100):
        start = time.perf_counter()
        step()
        samples.append(time.perf_counter() - start)
    return samples


def copy_seconds(moved_bytes):
    """How long the device takes over a copy that reads half of these bytes and writes the other half."""
    source = torch.ones(max(moved_bytes // 8, 1), device=DEVICE)
    target = torch.empty_like(source)
    return statistics.median(sample_seconds(lambda: target.copy_(source)))


def peak_bytes(step):
    """The most tensor memory that `step` holds at once, beyond what was held before it."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in changes), initial=0))


def as_cuda_graph(step):
    """`step` captured, as training runs it: with no Python between its kernels."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def environment():
    """The hardware and versions that belong beside every figure."""
    installed = {package.name.lower(): package.version for package in importlib.metadata.distributions()}
    return {
        "gpu": torch.cuda.get_device_name() if ON_GPU else None,
        "cpu": cpuinfo.get_cpu_info().get("brand_raw", platform.machine()),
        "threads": torch.get_num_threads(),
        "dtype": str(DTYPE).removeprefix("torch."),
        "system": platform.platform(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "triton": installed.get("triton"),
        "fastuav": installed.get("fastuav"),
    }
