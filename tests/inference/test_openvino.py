import multiprocessing
import random
import string
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import fastuav
from fastuav.inference.backends import load_backend, openvino
from fastuav.inference.backends.openvino import OpenVinoBackend, runner
from fastuav.inference.backends.openvino.size_cache import SizeCache
from fastuav.io import prefetch
from fastuav.nn.conv import ConvNorm
from fastuav.nn.dysample import DySample
from fastuav.ops.nms import NMSConfig, NotFiniteError
from fastuav.runtime.devices import has_native_bfloat16
from tests.inference.test_backends import CPU, SIZE, assert_same_rows, find, lively, plain_rows
from tests.support.thermal import SHIPPED, thermal_scene

pytestmark = pytest.mark.skipif(not openvino.is_available(), reason="needs OpenVINO on x86-64")
SOME, ALL = NMSConfig(0.31, 0.7, False, None), NMSConfig(0.001, 1.0, False, None)


@pytest.fixture
def images(monkeypatch):
    """Tiny ones, which OpenVINO is made to take, in float32: a wrong graph then cannot hide in the rounding."""
    monkeypatch.setattr(openvino, "MIN_PIXELS", 0)
    monkeypatch.setattr(openvino, "has_native_bfloat16", lambda: False)
    return torch.randint(256, (2, 64, 96, 3), dtype=torch.uint8)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def compiled(model):
    """A backend that fails where it would hand over to PyTorch."""
    return OpenVinoBackend(model, mock.Mock(side_effect=AssertionError("it ran on PyTorch")))


@pytest.mark.parametrize("name", ["yolov8n", "ada-yolo", "yolo11n+msconv+asff"])
def test_the_compiled_network_finds_what_the_model_does(name, images, monkeypatch):
    monkeypatch.setattr(runner, "_CHUNK", 50)
    model = fastuav.create_model(name, 3)
    for module in model.modules():
        if isinstance(module, DySample):  # shifts of pixels, many of them off the map
            nn.init.normal_(module.offset.bias, std=6)
    backend = compiled(lively(model, images))
    for rules in SOME, ALL:
        assert_same_rows(find(backend, images, SIZE, rules), plain_rows(model, images, rules))
    assert find(backend, images, SIZE, NMSConfig(1.0, 0.7, False, None)).shape == (0, 7)


def test_by_default_trained_weights_find_what_float32_finds_and_the_same_each_time():
    """In bfloat16, if the processor has it. At 1,600 px its coordinates would lie 8 px apart."""
    detector, scene = fastuav.Detector(SHIPPED), thermal_scene(0, 1600, 96)
    with mock.patch.object(runner.Runner, "find", autospec=True, side_effect=runner.Runner.find) as on_openvino:
        first, second, exact = (detector(scene, imgsz=1600, precision=p)[0] for p in ("auto", "auto", "fp32"))
    assert on_openvino.call_count == 2
    assert np.array_equal(first.xyxy, second.xyxy) and np.array_equal(first.scores, second.scores)
    sure = exact[exact.scores > 0.3]
    distances = abs(sure.xyxy[:, None] - first.xyxy).max(2)
    assert len(sure) > 20
    assert np.median(distances.min(1)) < 0.1
    np.testing.assert_allclose(first.scores[distances.argmin(1)], sure.scores, atol=0.03)


def test_our_layers_in_other_arrangements_are_compiled_too(images):
    model = fastuav.create_model("yolov8n", 3)
    model.model[9].cv1 = ConvNorm(256, 128)
    model.model[4].cv1 = nn.Sequential(nn.Conv2d(64, 64, 3, padding=2, dilation=2, groups=64), ConvNorm(64, 64))
    model.model[10] = DySample(256, style="pl", groups=2, dyscope=True)
    for weight in model.model[10].offset.weight, model.model[10].scope.weight:
        nn.init.normal_(weight, std=0.1)
    assert_same_rows(find(compiled(lively(model, images)), images, SIZE, ALL), plain_rows(model, images, ALL))


class Doubled(nn.Sequential):
    def forward(self, x):
        return 2 * super().forward(x)


def test_a_hook_on_any_kind_of_layer_is_called(images):
    model = lively(fastuav.create_model("ada-yolo+msconv", 3), images)
    kinds = {}
    for name, module in model.named_modules():
        if not isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterDict):
            kinds.setdefault((name.split(".")[-1].strip(string.digits), type(module)), module)
    for module in list(kinds.values())[1:]:  # one on the network itself already rules this backend out
        with module.register_forward_hook(lambda *_: None), pytest.raises(AssertionError, match="ran on PyTorch"):
            find(compiled(model), images, SIZE, SOME)


def test_a_users_block_gives_its_own_result(images):
    model = fastuav.create_model("yolov8n", 3)
    model.model[15] = Doubled(model.model[15])
    backend = load_backend(lively(model, images), CPU, "auto")
    assert_same_rows(find(backend, images, SIZE, SOME), plain_rows(model, images, SOME))


@pytest.mark.parametrize(
    ("tensor", "value"),
    [("model.2.cv1.bn.bias", np.inf), ("model.22.cv3.1.2.weight", np.nan), ("model.22.cv2.0.1.conv.weight", np.nan)],
)
def test_damaged_weights_raise(tensor, value, images, monkeypatch):
    monkeypatch.setattr(openvino, "has_native_bfloat16", has_native_bfloat16)
    model = lively(fastuav.create_model("yolov8n", 3), images)
    model.get_parameter(tensor).data[1] = value
    with pytest.raises(NotFiniteError):
        find(load_backend(model, CPU, "auto"), images, SIZE, ALL)


def test_pytorch_takes_over_aloud_where_openvino_fails(images, monkeypatch, capsys):
    monkeypatch.setattr(runner, "_core", mock.Mock(side_effect=RuntimeError("no such\nplugin")))
    model = lively(fastuav.create_model("yolov8n", 3), images)
    assert_same_rows(find(load_backend(model, CPU, "auto"), images, SIZE, SOME), plain_rows(model, images, SOME))
    assert "so PyTorch runs it: no such plugin" in " ".join(capsys.readouterr().err.split())


def test_a_generators_first_result_does_not_wait_for_a_batch(weights, two_threads):
    frames = iter([np.zeros((64, 64, 3), np.uint8)] * 50)
    next(fastuav.Detector(weights).stream(frame for frame in frames))
    assert len(list(frames)) >= 50 - (2 + prefetch.THREADS)


def test_threads_and_batches_get_their_own_results(images, two_threads):
    model, batches = (
        lively(fastuav.create_model("yolov8n", 3), images),
        [images, images[:1], images.flip(0), images[1:]],
    )
    backend, expected = compiled(model), [plain_rows(model, batch, SOME) for batch in batches]
    with ThreadPoolExecutor(3) as threads:
        found = list(threads.map(lambda batch: find(backend, batch, SIZE, SOME), batches * 10))
    for actual, rows in zip(found, expected * 10, strict=True):
        assert_same_rows(actual, rows)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_does_not_wait_for_its_parents_threads(images, two_threads):
    backend = load_backend(lively(fastuav.create_model("yolov8n", 3), images), CPU, "auto")
    count = len(find(backend, images, SIZE, SOME))

    def in_child():
        torch.set_num_threads(1)  # as PyTorch itself needs after a fork
        assert len(find(backend, images, SIZE, SOME)) == count

    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_can_exit_as_a_servers_worker_does():
    program = """
import os, signal, numpy, torch, fastuav
torch.set_num_threads(2)
detector = fastuav.Detector("ada-yolo-thermal")
detector.predict([numpy.zeros((192, 192, 3), numpy.uint8)] * 3, imgsz=192)
if os.fork():
    os._exit(os.wait()[1] != 0)
signal.alarm(60)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def compilations(keys):
    cache, added = SizeCache(), []
    for key in keys:
        if not cache.get(key) and cache.admits(key, 640 * 640, 1):
            added.append(cache.add(key, 640 * 640, key))
        assert len(cache.kept) <= 8
    return added


def test_changing_sizes_cause_few_compilations():
    sizes = list(range(1, 41))
    assert compilations(sizes * 10) == sizes[:4]
    assert compilations(sizes * 100) == sizes[:8]
    assert len(compilations(random.Random(0).choices(sizes, k=4000))) <= 8
    assert compilations(size for size in sizes for _ in range(20)) == sizes


def test_large_inputs_share_a_memory_limit():
    cache = SizeCache()
    assert cache.admits("first", 8192**2, 1)
    cache.add("first", 8192**2, "network")
    assert not cache.get("second")
    assert not cache.admits("second", 4096**2, 1)
    assert cache.admits("second", 4096**2, 15)
    assert not cache.kept
