import pytest

import fastuav
from benchmarks.thermal_palettes import PALETTES, lookup_table
from fastuav.checkpoints.shipped import SHIPPED, locate
from fastuav.checkpoints.weights import Weights
from fastuav.data.images import read_image
from fastuav.data.load import load_dataset
from fastuav.metrics.score import score


def test_the_shipped_weights_are_small_and_open_by_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert all(locate(name).stat().st_size < 7e6 for name in SHIPPED)
    detector = fastuav.Detector("ada-yolo-thermal")
    assert repr(detector) == "Detector('ada-yolo-thermal')"  # as figures are titled, with no path of the installation
    assert (detector.name, detector.classes) == ("ada-yolo", ("Person", "Car", "Bicycle", "OtherVehicle"))


def test_they_start_a_run_by_name(scenes, tmp_path, capsys):
    quick = {"epochs": 1, "imgsz": 64, "val": False, "plots": False}
    fastuav.Detector().train(scenes, out=tmp_path, weights="ada-yolo-thermal", **quick)
    assert "tensors of trained ada-yolo" in capsys.readouterr().err


@pytest.mark.parametrize("palette", PALETTES)
def test_they_find_what_is_labelled_in_real_thermal_images(real_data, palette):
    dataset = load_dataset(real_data / "hit-uav")
    samples = dataset.split("val")[::10]
    images = [lookup_table(PALETTES[palette], gamma=1)[read_image(sample.path)[..., 0]] for sample in samples]
    found = fastuav.Detector("ada-yolo-thermal").predict(images, conf=0.01)
    scores = score(found, samples, dataset.classes, protocol="coco", split="val")
    assert min(scores.per_class[name].ap50 for name in ("Person", "Car")) > 0.75


def test_they_know_their_training_images(real_data):
    seen = Weights.load("ada-yolo-thermal").trained_on.seen
    splits = load_dataset(real_data / "hit-uav").splits
    assert len(seen) == 2029
    assert all(sample.digest in seen for sample in splits["train"])
    assert not any(sample.digest in seen for sample in splits["val"])
