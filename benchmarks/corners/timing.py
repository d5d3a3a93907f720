"""Times one case."""

import contextlib
import io
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import matplotlib
import torch

import fastuav
from benchmarks.measure import DEVICE, DTYPE, ON_GPU, sample_seconds
from fastuav.checkpoints.weights import Weights
from fastuav.models.info import count_gflops

RUN = """
import atexit, pathlib
atexit.register(lambda: pathlib.Path("status").write_text(pathlib.Path("/proc/self/status").read_text()))
from {} import main
main()
"""


def peak_mib(status):
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path(status).read_text())[1]) / 1024  # getrusage's is inherited


def time_process(module, arguments, folder, cpu):
    """The seconds, of the clock or of `cpu` time, and the peak memory of a module's `main`, as two cells of a table."""
    clock = (lambda: os.times().children_user + os.times().children_system) if cpu else time.perf_counter
    started, here = clock(), Path(tempfile.mkdtemp(dir=folder))
    paths = {"PYTHONPATH": os.pathsep.join(sys.path), "XDG_CACHE_HOME": str(here)}  # each is a first run on its data
    paths["MPLCONFIGDIR"] = matplotlib.get_cachedir()  # but Matplotlib keeps its list of fonts
    command = [sys.executable, "-c", RUN.format(module), *map(str, arguments)]
    done = subprocess.run(command, cwd=here, env=os.environ | paths, capture_output=True)
    if done.returncode:
        raise SystemExit(f"{arguments} failed:\n{done.stderr.decode()[-2000:]}")
    return f"{clock() - started:.1f} | {peak_mib(here / 'status'):,.0f}"


def time_network(name, classes, batch, pixels, data, folder):
    """GFLOP/s and images a second of prediction and of training, then the peak. Random weights find no boxes."""
    (height, width), model, here = (
        pixels.shape[:2],
        fastuav.create_model(name, classes),
        Path(tempfile.mkdtemp(dir=folder)),
    )
    names = tuple(map(str, range(classes)))
    Weights(model=model, classes=names, category_ids=names, imgsz=width).save(here / "random.safetensors")
    detector, gflops = fastuav.Detector(here / "random.safetensors"), count_gflops(model, width)
    predicted = batch / statistics.median(sample_seconds(lambda: detector.predict([pixels] * batch, batch=batch)))
    # An epoch is one batch. Training images are square, and a step is three times the forward pass's arithmetic.
    with contextlib.redirect_stderr(io.StringIO()):
        run = detector.train(data, out=here, batch=batch, epochs=20 if ON_GPU else 3, val=False, plots=False)
    trained = batch / min(row["seconds"] for row in run.history)
    peak = torch.cuda.max_memory_allocated() / 2**20 if ON_GPU else peak_mib("/proc/self/status")
    return predicted, predicted * gflops * height / width, trained, trained * gflops * 3, peak


def matrix_product_gflops():
    square = torch.rand(2048 * (1 + ON_GPU), 2048 * (1 + ON_GPU), device=DEVICE, dtype=DTYPE)
    return 2 * len(square) ** 3 / min(sample_seconds(lambda: square @ square)) / 1e9
