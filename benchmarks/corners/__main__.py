"""Looks for slow corners: `python -m benchmarks.corners` times every feature on a usual input and on a larger one.

Commands and Python programs are timed whole, as a user waits for them. With --networks, each model is timed warm
instead, and its arithmetic a second is set against this device's matrix product. Each case has a process of its own,
whose peak memory is given.
"""

import argparse
import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.corners.cases import commands, programs
from benchmarks.corners.inputs import Inputs
from benchmarks.corners.timing import matrix_product_gflops, time_network, time_process
from benchmarks.measure import ON_GPU, environment

SCALE = 8 if ON_GPU else 1  # a GPU needs more work to be kept busy
MODELS = ["yolov8n", *(f"yolov8n+{switch}" for switch in ("p2", "dysample", "asff", "msconv"))]
MODELS += ["ada-yolo", "msconv-yolo", *(f"yolov8{size}" for size in "smlx")]


def networks():
    """The model, the classes, the batch, and the image's width and height."""
    yield from ((name, 10, 2 * SCALE, 320, 320) for name in MODELS)
    yield from (("ada-yolo", 10, batch, 160 * (1 + ON_GPU), 160 * (1 + ON_GPU)) for batch in (1, 8, 64))
    yield from (("ada-yolo", 10, SCALE, *size) for size in ((640, 640), (1280, 736), (1920, 1088)))
    yield from (("ada-yolo", classes, 2 * SCALE, 320, 320) for classes in (1, 365))


def print_features(inputs, options):
    unit = "CPU seconds" if options.cpu else "Seconds"
    print(f"\n| Case | {unit} | Peak MiB | Ten times the input: {unit.lower()} | Peak MiB |")
    print("|---|---:|---:|---:|---:|")
    for module, cases in ("fastuav.cli", commands), ("benchmarks.corners.programs", programs):
        for name, arguments in cases(inputs, options.weights):
            if re.search(options.only, name):
                given = map(arguments, (1, 10))
                cells = (time_process(module, each, inputs.folder, options.cpu) if each else " | " for each in given)
                print("|", name, "|", " | ".join(cells), "|", flush=True)


def print_networks(inputs, options):
    limit, context = matrix_product_gflops(), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fastuav.detector"])
    print(f"\nShares are of a matrix product's {limit:,.0f} GFLOP/s.\n")
    print("| Network | Predicts, images/s | Share | Trains, images/s | Share | Peak MiB |")
    print("|---|---:|---:|---:|---:|---:|")
    for model, classes, batch, width, height in networks():
        name = f"{model}, {classes} classes, {batch} x {width}x{height}"
        if re.search(options.only, name):
            data = inputs.labelled(batch, tuple(map(str, range(classes))))
            with ProcessPoolExecutor(1, context) as process:
                job = model, classes, batch, inputs.pixels(width, height), data, inputs.folder
                fast, fast_flops, slow, slow_flops, peak = process.submit(time_network, *job).result()
            shares = f"{fast:.1f} | {fast_flops / limit:.0%} | {slow:.2f} | {slow_flops / limit:.0%}"
            print(f"| {name} | {shares} | {peak:,.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression that the cases' names must hold")
    parser.add_argument("--weights", default="ada-yolo-thermal", help="for the commands and programs")
    parser.add_argument("--cpu", action="store_true", help="give CPU time, which other programs disturb less")
    parser.add_argument("--networks", action="store_true", help="time each model size and switch instead")
    options = parser.parse_args()
    print(", ".join(f"{name} {value}" for name, value in environment().items() if value))
    with tempfile.TemporaryDirectory() as folder:
        (print_networks if options.networks else print_features)(Inputs(Path(folder)), options)


if __name__ == "__main__":
    main()
