import csv
import io
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

from fastuav.detections import Detections
from fastuav.draw import class_colour
from fastuav.errors import InputError


@pytest.fixture
def found():
    image = np.full((100, 200, 3), 90, np.uint8)
    return Detections(
        xyxy=np.array([[110, 20, 140, 60], [150, 70, 154, 72]], np.float32),
        scores=np.array([0.9, 0.3], np.float32),
        class_ids=np.array([1, 0]),
        classes=("van", "bus"),
        category_ids=(7, 3),
        path=Path("a.jpg"),
        size=(200, 100),
        load_image=lambda: image,
    )


def test_boxes_are_picked_by_mask_indices_or_slice(found):
    for which in found.scores < 0.5, [False, True], [1], slice(1, None), -1, "van":
        picked = found[which]
        assert (picked.xyxy.tolist(), picked.names, picked.size) == ([[150, 70, 154, 72]], ["van"], (200, 100))
    assert [each.names for each in found] == [["bus"], ["van"]]
    assert repr(found) == "<Detections in a.jpg: 1 bus, 1 van>"
    assert repr(replace(found[:0], frame=0)) == "<Detections in a.jpg, frame 0: none>"


def test_each_format_worked_by_hand(found):
    place = {"source": "a.jpg", "frame": None, "time": None}
    box = {"class_id": 1, "class": "bus", "score": 0.9, "x1": 110, "y1": 20, "x2": 140, "y2": 60}
    assert json.loads(json.dumps(found.to_records()))[0] == place | box
    first = found[0]
    assert first.to_coco() == [{"image_id": "a", "category_id": 3, "bbox": [110, 20, 30, 40], "score": 0.9}]
    assert first.to_yolo() == "1 0.6250000 0.4000000 0.1500000 0.4000000\n"
    assert first.to_yolo(scores=True).endswith(" 0.4000000 0.9\n")
    assert first.to_visdrone() == "110.0,20.0,30.0,40.0,0.9,9,-1,-1\n"
    assert replace(first, classes=("van", "boat")).to_visdrone().split(",")[5] == "3"
    assert replace(first, frame=4).to_visdrone() == "5,-1,110.0,20.0,30.0,40.0,0.9,9,-1,-1\n"
    assert replace(first, frame=4).to_coco()[0]["image_id"] == "a/000004"
    assert first.to_csv().splitlines() == [",".join(place | box), '"a.jpg","","",1,"bus",0.9,110.0,20.0,140.0,60.0']
    none = found[:0]
    assert not any([none.to_records(), none.to_coco(), none.to_yolo(), none.to_visdrone(), none.to_csv(header=False)])


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@A1", "\t=1", "\r=1", '=A,"b"\n=2'])
def test_text_stays_text_in_a_spreadsheet(found, text):
    table = replace(found, classes=("사람", text), path=Path(text), xyxy=found.xyxy - 111).to_csv()
    first, second = csv.DictReader(io.StringIO(table, newline=""))
    assert (first["class"], first["source"], first["x1"], second["class"]) == (f"'{text}", f"'{text}", "-1.0", "사람")


def test_a_result_draws_saves_and_shows_itself(found, tmp_path):
    drawn = found.draw()
    assert tuple(drawn[40, 109]) == class_colour(1)
    found.image()[:] = 0
    assert np.array_equal(cv2.imread(str(found.save(tmp_path / "new/a.png"))), drawn)
    assert np.array_equal(cv2.imdecode(np.frombuffer(found._repr_png_(), np.uint8), 1), drawn)
    assert abs(cv2.imread(str(found.save(tmp_path / "a.JPG")))[40, 109] - np.array(class_colour(1))).max() < 30
    for name, cause in ("new/a.png", "overwritten"), ("a.txt", "end the name in"):
        with pytest.raises(InputError, match=cause):
            found[:0].save(tmp_path / name)
    assert np.array_equal(cv2.imread(str(tmp_path / "new/a.png")), drawn)


def test_a_large_image_keeps_its_lines_in_a_notebook(found):
    large = replace(found, xyxy=found.xyxy * 16, size=(3200, 900), load_image=lambda: np.zeros((900, 3200, 3), "u1"))
    shown = cv2.imdecode(np.frombuffer(large._repr_png_(), np.uint8), 1)
    assert shown.shape == (450, 1600, 3) and tuple(shown[300, 879]) == class_colour(1)


def test_a_result_without_its_image_says_so(found):
    bare = Detections(xyxy=found.xyxy, scores=found.scores, class_ids=found.class_ids)
    assert bare._repr_png_() is None and bare.names == ["1", "0"] and bare.to_coco()[0]["category_id"] == 1
    assert tuple(bare.draw(found.image())[40, 109]) == class_colour(1)
    for attempt, cause in (
        (bare.draw, "no image"),
        (bare.to_yolo, "size"),
        (replace(found, size=(9, 9)).draw, "changed"),
    ):
        with pytest.raises(InputError, match=cause):
            attempt()


def test_only_a_bgr_array_of_its_size_is_drawn_on(found):
    with pytest.raises(InputError, match="BGR"):
        found.draw(found.image()[..., 0])
    with pytest.raises(InputError, match=r"\(200, 100\) pixels, not \(100, 50\)"):
        found.draw(found.image()[::2, ::2])


def test_supervision_takes_a_copy(found):
    supervision = pytest.importorskip("supervision")
    theirs = found.to_supervision()
    assert (theirs.area.tolist(), theirs.class_id.tolist()) == ([1200, 8], [1, 0])
    assert theirs[theirs.confidence > 0.5]["class_name"].tolist() == ["bus"]
    assert not np.shares_memory(theirs.xyxy, found.xyxy)
    assert len(supervision.Detections.merge([theirs, found[:0].to_supervision()])) == 2


def test_importing_results_is_light():
    code = "import sys, fastuav.detections; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"av", "cv2", "PIL", "supervision", "torch"} & set(loaded)


def test_a_mistake_in_picking_a_class_is_not_an_empty_result(found):
    for which, cause in (found.names == "van", "one value for each box"), ("vans", "no class 'vans'"):
        with pytest.raises(InputError, match=cause):
            found[which]
    assert len(found[:0]["van"]) == 0
