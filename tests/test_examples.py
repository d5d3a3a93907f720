import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torchvision

import fastuav
from fastuav.data.scenes import write_scenes
from fastuav.models.registry import registered

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_layers_in_torchvision():
    network = runpy.run_path(EXAMPLES / "layers_in_torchvision.py")["network"]
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


def test_a_loop_of_ones_own_lowers_the_loss():
    losses = runpy.run_path(EXAMPLES / "own_loop.py")["losses"]
    assert losses[-1] < losses[0]


@mock.patch.dict(registered)
@mock.patch("signal.signal")
def test_own_models_train_from_the_command_line_and_download_once(_, tmp_path, monkeypatch):
    write_scenes(tmp_path / "data", {"train": 2, "val": 1}, 64)
    download = mock.Mock(return_value=torchvision.models.resnet18().state_dict())
    monkeypatch.setattr(torchvision.models.ResNet18_Weights, "get_state_dict", download)
    options = "--model=resnet-yolo", "--epochs=1", "--imgsz=64", "--no-plots", f"--out={tmp_path / 'run'}"
    monkeypatch.setattr(sys, "argv", ["own_models.py", "train", str(tmp_path / "data"), *options])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(EXAMPLES / "own_models.py", run_name="__main__")

    detector = fastuav.Detector(tmp_path / "run/best.safetensors")
    assert len(detector.predict(tmp_path / "data/images/val")) == 1
    assert detector.info()["gflops"] > fastuav.Detector("gated-yolo").info()["gflops"]
    assert download.call_count == 1
