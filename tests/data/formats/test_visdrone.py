import pytest

from fastuav.data.dataset import ANY_CLASS
from fastuav.data.load import load_dataset
from fastuav.errors import InputError
from tests.support.labels import SCENES, dropped_of, scenes_of, write, write_images, write_visdrone


@pytest.mark.parametrize("doubled", [False, True])
def test_the_download_is_read_as_it_is(tmp_path, doubled):
    for split in ("train", "val", "test-dev"):
        name = f"VisDrone2019-DET-{split}"
        write_visdrone(tmp_path / name / (name if doubled else ""))
    write_images(tmp_path / "VisDrone2019-DET-test-challenge/images", ["z"])
    dataset = load_dataset(tmp_path)
    assert (dataset.protocol, dataset.category_ids) == ("visdrone", tuple(range(1, 11)))
    assert {name: scenes_of(split) for name, split in dataset.splits.items()} == dict.fromkeys(
        ("train", "val", "test"), SCENES
    )
    assert list(load_dataset(tmp_path / "VisDrone2019-DET-val").splits) == ["val"]


def test_regions_others_and_strays(tmp_path):
    write_visdrone(tmp_path)
    write(tmp_path / "annotations/c.txt", "1,2,30,40,0,0,0,0,\r\n5,5,5,5,0,11,0,0,\r\n6,6,6,6,0,4,0,0\r\n")
    write(tmp_path / "annotations/lost.txt", "1,2,3,4,1,1,0,0")
    write_images(tmp_path / "images", ["bare"])
    dataset = load_dataset(tmp_path)
    assert scenes_of(dataset.splits["train"]) == SCENES
    sample = dataset.splits["train"][2]
    assert sample.ignored_xyxy.tolist() == [[1, 2, 31, 42], [6, 6, 12, 12]]
    assert sample.ignored_class_ids.tolist() == [ANY_CLASS, 3]
    assert dropped_of(dataset) == {
        'boxes of category 11, "others"': 1,
        "label files with no image": 1,
        "images with no label file": 1,
    }


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,2,3,4,1,12,0,0", "category 12"),
        ("1,2,3,4,0.9,1,-1,-1", "predictions"),
        ("1,2,3,4,1,1,0", "expected 8 numbers"),
        ("1,2,,4,1,1,0,0", "expected a number"),
        ("#REF!,2,3,4,1,1,0,0", "#REF!"),
        ("nan,2,3,4,1,1,0,0", "finite"),
        ("1.119;2;3;4;1;1;0;0", "decimal or thousands"),
        ("1,119\t2\t3\t4\t1\t1\t0\t0", "decimal or thousands"),
    ],
)
def test_a_wrong_row_is_named(tmp_path, row, message):
    write(write_visdrone(tmp_path) / "annotations/b.txt", f"1,2,3,4,1,1,0,0\n\n{row}\n")
    with pytest.raises(InputError, match=rf"b\.txt, line 3: .*{message}"):
        load_dataset(tmp_path)


def test_two_folders_for_one_split_are_refused(tmp_path):
    for name in ("2018-val", "2019-val"):
        write_visdrone(tmp_path / name)
    with pytest.raises(InputError, match="could both be the val split"):
        load_dataset(tmp_path)
