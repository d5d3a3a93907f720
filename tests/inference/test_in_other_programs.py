"""Prediction inside programs that set PyTorch up in their own way, and networks that overflow."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import fastuav
from fastuav import Detector, InputError
from fastuav.inference.config import PredictConfig
from fastuav.models.info import count_gflops
from tests.support.boxes import as_rows
from tests.support.thermal import SHIPPED, thermal_scene

IMAGE = thermal_scene(0)


@pytest.fixture(scope="module")
def expected():
    [found] = Detector(SHIPPED).predict(IMAGE, tile=True, device="cpu", precision="fp32")
    assert len(found)
    return as_rows(found)


def rows(detector, precision="fp32"):
    return as_rows(detector.predict(IMAGE, tile=True, device="cpu", precision=precision)[0])


def test_a_detector_that_has_predicted_can_be_pickled_and_copied(expected):
    detector = Detector(SHIPPED)
    assert detector.model is not None and len(rows(detector))
    for other in pickle.loads(pickle.dumps(detector)), copy.deepcopy(detector):
        np.testing.assert_array_equal(rows(other), expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_default_dtype_and_autocast_change_no_box(expected, dtype):
    torch.set_default_dtype(dtype)
    try:
        with torch.autocast("cpu"):
            np.testing.assert_array_equal(rows(Detector(SHIPPED)), expected)
        assert torch.get_default_dtype() == dtype
    finally:
        torch.set_default_dtype(torch.float32)


def test_explain_works_under_autocast(tmp_path):
    with torch.autocast("cpu"):
        files = Detector(SHIPPED).explain(IMAGE, out=tmp_path, imgsz=64, device="cpu")
    assert len(files) == 4 and all(file.stat().st_size for file in files)


class Overflows(nn.Module):
    """The identity, by way of values that float16 cannot hold."""

    def forward(self, x):
        return x * 2.0**20 / 2.0**20


def test_an_overflow_in_float16_runs_again_in_float32(expected, capsys):
    detector = Detector(SHIPPED)
    detector.model.model[0] = nn.Sequential(detector.model.model[0], Overflows())
    np.testing.assert_allclose(rows(detector, "fp16"), expected, atol=1e-3)
    assert "overflows in float16" in capsys.readouterr().err


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("towers", ["cv2", "cv3"])
def test_output_that_is_not_finite_is_an_error(backend, towers):
    detector = Detector(SHIPPED)
    for tower in getattr(detector.model.head, towers):
        tower[2].bias.data[0] = torch.nan
    with fastuav.use_backend(backend), pytest.raises(InputError, match="not finite"):
        rows(detector)


def test_a_class_name_wins_over_a_number():
    assert PredictConfig(classes=["1"]).class_ids(("1", "2", "0")) == [0]
    for number in 1, [1], np.array([1]), "#1":
        assert PredictConfig(classes=number).class_ids(("1", "2", "0")) == [1]
    assert PredictConfig(classes="1,car").class_ids(("car", "bus")) == [1, 0]


class OnTokens(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x.flatten(2).mT).mT.reshape(x.shape)


@pytest.mark.parametrize("attention", [False, True])
def test_linear_layers_and_attention_are_counted(attention):
    model, tokens, width = fastuav.create_model("yolov8n", 1), (160 // 32) ** 2, 256
    before = count_gflops(model, 160)
    layer = nn.TransformerEncoderLayer(width, 4, width, batch_first=True) if attention else nn.Linear(width, width)
    model.model[9] = nn.Sequential(model.model[9], OnTokens(layer))
    added = 6 * tokens * width**2 + 2 * tokens**2 * width if attention else tokens * width**2
    assert count_gflops(model, 160) - before == pytest.approx(2 * added / 1e9)
    with torch.inference_mode():
        assert count_gflops(model, 160) - before == pytest.approx(2 * added / 1e9)
