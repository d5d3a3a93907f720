import pytest

from fastuav.data.load import load_dataset
from fastuav.errors import InputError
from tests.support.labels import SCENES, dropped_of, scenes_of, voc_text, write, write_images, write_voc

CLEAN = voc_text(SCENES["a"])


def test_image_sets_give_the_splits(tmp_path):
    root = write_voc(tmp_path / "VOCdevkit/VOC2007")
    for name, text in {"train": "a\r\nlost\r\n", "val": "b.jpg", "trainval": "a\nb", "car_train": "c -1"}.items():
        write(root / f"ImageSets/Main/{name}.txt", text)
    dataset = load_dataset(tmp_path)
    assert {name: list(scenes_of(split)) for name, split in dataset.splits.items()} == {"train": ["a"], "val": ["b"]}
    assert dropped_of(dataset) == {"listed images with no label file": 1, "label files that ImageSets does not list": 1}


def test_files_beside_their_images_with_stale_names_and_no_size(tmp_path):
    write_images(tmp_path, "ab")
    write(tmp_path / "a.xml", CLEAN.replace("<size>", "<filename>b.jpg</filename><size>").replace("128", "0"))
    dataset = load_dataset(tmp_path)
    (sample,) = dataset.splits["train"]
    assert (sample.path.name, sample.width, dataset.classes) == ("a.jpg", 128, ("car", "pedestrian"))
    assert dropped_of(dataset) == {"images with no label file": 1}


def test_difficult_objects_are_ignored_and_parts_are_no_objects(tmp_path):
    part = "<part><name>hand</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>"
    text = CLEAN.replace("<difficult>0", "<difficult>1", 1).replace("<object>", f"<object>{part}")
    write(write_voc(tmp_path) / "Annotations/a.xml", text)
    sample = load_dataset(tmp_path).splits["train"][0]
    assert scenes_of([sample]) == {"a": SCENES["a"][1:]}
    assert sample.ignored_xyxy.tolist() == [[8, 4, 40, 20]] and sample.ignored_class_ids.tolist() == [3]


def test_cvats_label_map_orders_the_classes(tmp_path):
    (write_voc(tmp_path) / "classes.txt").unlink()
    write(tmp_path / "labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\nmotor:1,2,3::\n")
    assert load_dataset(tmp_path).classes == ("motor", "car", "pedestrian")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<xmax>66", "<xmax>n/a", "line 4: <xmax> must be a number"),
        ("<name>pedestrian", "<name>", "line 4: an object needs a <name>"),
        ("pedestrian", "R&D", "line 4: not valid XML"),
        ("<width>128", "<width>256", "labels are for 256 x 64"),
        ("<annotation>", '<?xml version="1.0" encoding="GBK"?><annotation>', "line 1: .*UTF-8"),
        (CLEAN, "", "line 1: not valid XML"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, old, new, message):
    write(write_voc(tmp_path) / "Annotations/a.xml", CLEAN.replace(old, new))
    with pytest.raises(InputError, match=rf"a\.xml.*{message}"):
        load_dataset(tmp_path)
