import json
import shutil

import pytest
from rich.console import Console

from fastuav.data.load import load_dataset
from fastuav.data.summary import label_sheet, report, summarize
from fastuav.draw import class_colour
from tests.support.labels import WRITERS, write, write_visdrone, write_yolo


def printed(summary):
    console = Console(width=200)
    with console.capture() as capture:
        console.print(report(summary))
    return " ".join(capture.get().split())


@pytest.mark.parametrize("format", WRITERS)
def test_counts_and_sizes(tmp_path, format):
    summary = json.loads(json.dumps(summarize(load_dataset(WRITERS[format](tmp_path)), imgsz=256)))
    split = summary["splits"]["train"]
    assert summary["format"] == format and summary["classes"][3] == "car"
    assert (split["images"], split["objects"], split["ignored_regions"], split["box_area"]) == (3, 3, 0, 776)
    assert split["per_class"]["car"] == 1 and split["objects_per_image"] == {"median": 1, "mean": 1, "max": 2}
    assert list(split["sizes"]["counts"].values()) == [0, 1, 0, 0, 2, 0] and split["sizes"]["median"] == 32


@pytest.mark.parametrize(("side", "advice"), [(8, None), (1, "--imgsz 1280"), (0.25, "that small in the images")])
def test_advice_on_size(tmp_path, side, advice):
    summary = summarize(load_dataset(write_yolo(tmp_path, {"a": [(0, 8, 8, side, side)]})))
    on_size = [line for line in summary["advice"] if "under 8 px" in line]
    assert (len(on_size) == 1 and advice in on_size[0]) if advice else not on_size


def test_the_report_shows_names_as_they_are_and_what_was_dropped(tmp_path):
    write_yolo(tmp_path, {"a": [(0, 8, 8, 8, 8)] * 2})
    write(tmp_path / "classes.txt", "[bold]car[/x] :smile:\n자동차")
    text = printed(summarize(load_dataset(tmp_path)))
    assert "[bold]car[/x] :smile: 1 자동차 0" in text and "repeated boxes: 1" in text


def test_sizes_are_not_invented_without_images(tmp_path):
    shutil.rmtree(write_yolo(tmp_path) / "images")
    dataset = load_dataset(tmp_path)
    split = summarize(dataset)["splits"]["train"]
    assert (split["objects"], split["missing_images"], split["box_area"], split["sizes"]) == (3, 3, None, None)
    assert "missing images 3" in printed(summarize(dataset)) and label_sheet(dataset).any()


def test_the_sheet_draws_boxes_where_they_are(tmp_path):
    sheet = label_sheet(load_dataset(write_visdrone(tmp_path, {"a": [(3, 32, 16, 64, 32)]})))
    title = 18
    assert tuple(sheet[title + 200, 199]) == tuple(sheet[title + 300, 400]) == class_colour(3)


@pytest.mark.parametrize(("imgsz", "advised"), [(64, True), (256, False)])
def test_tiles_are_advised_where_resizing_makes_objects_tiny(tmp_path, imgsz, advised):
    advice = summarize(load_dataset(write_yolo(tmp_path, {"a": [(0, 8, 8, 10, 10)]})), imgsz)["advice"]
    assert ("With --tile, which trains at the images' own resolution, 0% are" in advice[0]) == advised
    assert ("--recipe small-objects" in advice[0]) == advised
