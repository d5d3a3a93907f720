"""Reading any tool's predictions, and writing ours."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from fastuav.data import results
from fastuav.data.dataset import Dataset
from fastuav.data.results import UNSCORED, read_results
from fastuav.errors import InputError
from fastuav.metrics.score import score
from tests.support.scoring import as_coco, defined_mean, detected, imitate_detector, labelled, run_pycocotools

CLEAN = "10,20,30,40,0.5,2,-1,-1\n1.5,2.5,3,4,0.75,1,-1,-1\n"


def data_set(names=("a.jpg", "b.jpg"), ids=None, category_ids=(1, 2, 3), objects=(), format="coco", **fields):
    samples = [
        labelled(objects, name=name, image_id=i) for name, i in zip(names, ids or [None] * len(names), strict=True)
    ]
    classes = ("person", "car", "bus")
    return Dataset(
        path=Path("data"), format=format, classes=classes, category_ids=category_ids, splits={"val": samples}, **fields
    )


def record(image_id="a", category_id=1, **fields):
    return {"image_id": image_id, "category_id": category_id, "bbox": [10, 20, 30, 40], "score": 0.5} | fields


@pytest.fixture
def read_json(tmp_path):
    def read(records, dataset):
        (tmp_path / "results.json").write_text(records if isinstance(records, str) else json.dumps(records))
        return read_results(tmp_path / "results.json", dataset, dataset.split("val"))

    return read


@pytest.fixture
def read_files(tmp_path):
    def read(files, dataset):
        for name, text in files.items():
            (tmp_path / name).write_bytes(text.encode())
        return read_results(tmp_path, dataset, dataset.split("val"))

    return read


def classes_of(found):
    return [detections.class_ids.tolist() for detections in found]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n\r\n").rstrip(),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace(",", " "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",-1,-1", ""),
        CLEAN.replace("0.5,2", "5e-1,2.0"),
    ],
)
def test_result_files_are_read_in_file_order(text, read_files, capsys):
    missing, found = read_files({"b.txt": text, "._b.txt": "x", "classes.txt": "car"}, data_set())
    assert found.xyxy.tolist() == [[10, 20, 40, 60], [1.5, 2.5, 4.5, 6.5]]
    assert (found.scores.tolist(), found.class_ids.tolist(), found.path) == ([0.5, 0.75], [1, 0], Path("b.jpg"))
    assert missing.xyxy.shape == (0, 4)
    assert "no detections for 1 of 2 images" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "holds no .txt files"),
        ({"c.txt": CLEAN}, r"c\.txt: the split has no image 'c'"),
        ({"a.txt": CLEAN + "\n1,2,3,4,0.5"}, r"a\.txt, line 4: expected left,top"),
        ({"a.txt": "1,0,10,20,30,40,0.5,1,-1,-1"}, "found 10 numbers"),
        (
            {"a.txt": CLEAN + "1,2,3,4,0.5,4,-1,-1"},
            r"line 3: the data set has no category 4; use its ids: 1 \(person\)",
        ),
        ({"a.txt": "1 0.5 0.5 0.1 0.1 0.87"}, "line 1: the data set has no category 0.87"),
        ({"a.txt": CLEAN + "1,2,-3,4,0.5,1,-1,-1"}, "line 3: a size is negative"),
        ({"a.txt": CLEAN + "#REF!,2,3,4,0.5,1,-1,-1"}, "line 3: .*#REF!"),
        ({"a.txt": "1,2,3,4,nan,1,-1,-1"}, "line 1: .*finite"),
    ],
)
def test_wrong_result_files_are_named(files, message, read_files):
    with pytest.raises(InputError, match=message):
        read_files(files, data_set())


def test_categories_that_are_no_class_keep_their_rows(read_files):
    rows = {"a.txt": "".join(f"1,2,3,4,0.5,{category},-1,-1\n" for category in (0, 11, 3))}
    for dataset in (data_set(format="visdrone"), data_set(unscored_category_ids=(0, 11))):
        assert classes_of(read_files(rows, dataset)) == [[UNSCORED, UNSCORED, 2], []]


def test_ids_go_through_the_data_sets_tables(read_json):
    dataset = data_set(["7.jpg", "5.jpg"], ids=[5, "7"], category_ids=(0, "1", 7))
    assert classes_of(read_json([record(7, 7), record("5", 1), record(7.0, "0")], dataset)) == [[1], [2, 0]]


def test_a_split_may_number_its_categories_in_its_own_way(read_json):
    dataset = data_set(split_category_ids={"test": (2, 1, 3), "val": (3, 2, 1)})
    assert classes_of(read_json([record()], dataset)) == [[2], []]


def test_images_may_be_called_by_their_stems(read_json):
    dataset = data_set(["0042.jpg", "b.1.png"], ids=[0, 1])
    assert classes_of(read_json([record(42), record("b.1", 2), record("0042", 3)], dataset)) == [[0, 2], [1]]
    with pytest.raises(InputError, match="record 3: the split has no image '1'"):
        read_json([record(42), record("b.1"), record(1)], dataset)


@pytest.mark.parametrize("category_ids", [(0, 1, 2), (1, 2, 3)])
def test_ultralytics_counts_classes_from_one_and_calls_images_by_their_stems(category_ids, read_json):
    dataset = data_set(["001.jpg", "002.jpg"], ids=[2, 1], category_ids=category_ids)
    records = [record(1, 1, file_name="001.jpg"), record(2, 2, file_name="002.jpg")]
    assert classes_of(read_json(records, dataset)) == [[0], [1]]


def test_an_empty_list_is_no_detections(read_json):
    assert classes_of(read_json([], data_set())) == [[], []]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ('[{"image_id": ', "not valid JSON .*line 1"),
        ({"annotations": [record()]}, "not a COCO results file"),
        ([record(), [1, 2]], "record 2: expected"),
        ([{"image_id": "a", "category_id": 1, "bbox": [1, 2, 3, 4]}], "record 1: expected"),
        ([record(bbox=[1, 2, 3, 4, 0.5])], "record 1: expected"),
        ([record(bbox="1234")], "record 1: expected"),
        ([record(score=None)], "record 1: expected"),
        ([record(), record(score=float("inf"))], "record 2: the box and the score must be finite"),
        ([record(), record("z")], "record 2: the split has no image 'z'"),
        ([record(category_id=0)], "record 1: the data set has no category 0"),
        ([record("b")], r"could be x.b\.jpg or y.b\.jpg"),
        ([record(bbox=[0.5, 0.5, 0.1, 0.1])], "fractions of the image"),
    ],
)
def test_wrong_json_is_named(records, message, read_json):
    with pytest.raises(InputError, match=rf"results\.json.*{message}"):
        read_json(records, data_set(["a.jpg", "x/b.jpg", "y/b.jpg"]))


def test_a_missing_or_huge_file_is_refused(read_json, tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"nothing\.json"):
        read_results(tmp_path / "nothing.json", data_set(), [])
    monkeypatch.setattr(results, "MAX_JSON_BYTES", 10)
    with pytest.raises(InputError, match="limit"):
        read_json([record()], data_set())


OBJECTS = [[50 + 40 * i, 70, 20, 30, 1] for i in range(12)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y, w, h: {"bbox": [x, y, x + w, y + h]}, "only when read as left, top, right, bottom"),
        (lambda x, y, w, h: {"bbox": [x + w / 2, y + h / 2, w, h]}, "only when read as centre, width, height"),
        (lambda *bbox: {"bbox": bbox, "category_id": 1}, "one too low on 12 of 12"),
        (lambda *bbox: {"bbox": bbox, "category_id": 3}, "one too high on 12 of 12"),
    ],
)
def test_another_convention_is_refused_and_not_scored_as_zero(change, message, read_json):
    with pytest.raises(InputError, match=message):
        read_json([record("a", 2) | change(*row[:4]) for row in OBJECTS], data_set(objects=OBJECTS))


@pytest.mark.parametrize("kind", ["resized", "letterboxed", "stretched"])
def test_boxes_in_the_pixels_of_a_resized_image_are_refused(kind, read_json):
    dataset = data_set(objects=OBJECTS)
    size = np.array([dataset.split("val")[0].width, dataset.split("val")[0].height])
    scale = np.tile(320 / (size if kind == "stretched" else size.max()[None].repeat(2)), 2)
    padding = np.r_[size.max() - size, 0, 0] / 2 * (kind == "letterboxed")
    with pytest.raises(InputError, match="images resized to 320"):
        read_json([record("a", 2, bbox=((row[:4] + padding) * scale).tolist()) for row in OBJECTS], dataset)


def test_merely_bad_predictions_are_read(read_json):
    rng = np.random.default_rng(0)
    wrong_class = [record("a", [1, 3][i % 2], bbox=row[:4]) for i, row in enumerate(OBJECTS * 2)]
    anywhere = [record("b", 2, bbox=rng.uniform(0, 300, 4).tolist()) for _ in range(50)]
    assert [len(found) for found in read_json(wrong_class + anywhere, data_set(objects=OBJECTS))] == [24, 50]


def test_writers_sort_by_score_and_restore_the_ids():
    found = detected([[1.1, 2.2, 3.3, 4.4, 0.25, 0], [10, 20, 30, 40, 0.9, 2], [1, 1, 1, 1, 0.5, UNSCORED]])
    found = replace(found, xyxy=found.xyxy.astype(np.float32), scores=found.scores.astype(np.float32))
    assert found.to_visdrone((4, 5, 6)) == "10.0,20.0,30.0,40.0,0.9,6,-1,-1\n1.1,2.2,3.3,4.4,0.25,4,-1,-1\n"
    assert found.to_coco(9, ("x", "y", "z")) == [
        {"image_id": 9, "category_id": "z", "bbox": [10, 20, 30, 40], "score": 0.9},
        {"image_id": 9, "category_id": "x", "bbox": [1.1, 2.2, 3.3, 4.4], "score": 0.25},
    ]
    assert (detected().to_visdrone(()), detected().to_coco(9, ())) == ("", [])


def test_written_files_score_as_the_detections_do_here_and_in_pycocotools(read_json, read_files):
    dataset = data_set(ids=[8, 3], category_ids=(0, 1, 2), objects=OBJECTS)
    samples = dataset.split("val")
    found = list(zip(imitate_detector(samples, 3, per_image=60), samples, strict=True))
    records = [r for each, sample in found for r in each.to_coco(sample.image_id, dataset.category_ids)]
    files = {f"{sample.path.stem}.txt": each.to_visdrone(dataset.category_ids) for each, sample in found}
    direct = [each for each, _ in found]
    aps = [
        score(detections, samples, dataset.classes, protocol="coco", split="val").ap
        for detections in (direct, read_json(records, dataset), read_files(files, dataset))
    ]
    official = run_pycocotools(as_coco(direct, samples, 3)[0], json.loads(json.dumps(records)))
    assert 0 < aps[0] < 1
    assert aps == pytest.approx([defined_mean(official.eval["precision"][..., 0, -1])] * 3, abs=1e-12)


def test_records_that_share_their_labels_keep_their_own_rows(tmp_path):
    dataset, file = data_set(), tmp_path / "results.json"
    mask = {"segmentation": {"size": [1, 1], "counts": "1"}}
    records = [record("ab"[row % 2], 1 + row % 3, score=row / 20, **mask) for row in range(12)]
    file.write_text(json.dumps(records))
    first, second = read_results(file, dataset, dataset.splits["val"])
    assert (first.class_ids.tolist(), second.class_ids.tolist()) == ([0, 2, 1] * 2, [1, 0, 2] * 2)
    assert second.scores.tolist() == [row / 20 for row in range(1, 12, 2)]
    for faulty in record("c"), record(category_id=9), record(bbox=[1]):
        file.write_text(json.dumps([*records, faulty, *records, faulty]))
        with pytest.raises(InputError, match="record 13:"):
            read_results(file, dataset, dataset.splits["val"])
