import pytest

from fastuav.data.load import load_dataset
from fastuav.detections import VISDRONE_CLASSES as CLASSES
from fastuav.errors import InputError
from tests.support.labels import SCENES, dropped_of, scenes_of, write, write_images, write_yolo, write_yolo_labels

CLEAN = "1 0.5 0.5 0.25 0.5\n2 0.25 0.25 0.125 0.25\n"
NAMES = f"names: {list(CLASSES)}\n"
TRAIN, VAL = {"a": SCENES["a"]}, {"b": SCENES["b"]}


@pytest.fixture
def root(tmp_path):
    for split, scenes in {"train": TRAIN, "val": VAL}.items():
        write_images(tmp_path / "set/images" / split, scenes)
        write_yolo_labels(tmp_path / "set/labels" / split, scenes)
    return tmp_path / "set"


def splits_of(path):
    return {name: scenes_of(samples) for name, samples in load_dataset(path).splits.items()}


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \n\n \t\n"),
        CLEAN.replace("\n", ",,\n,,,\n").replace(" ", ","),
        *(CLEAN.replace(" ", separator) for separator in ("\t", ",", ", ", ";", "   ", "\xa0")),
        *(CLEAN.replace(".", ",").replace(" ", separator) for separator in " \t;"),
        CLEAN.strip(),
        CLEAN.replace("1 0.5", "1.0 5e-1"),
        "# class x y w h\n" + CLEAN,
        CLEAN.replace("0.5 0.5 0.25 0.5", "0.375 0.25 0.625 0.25 0.5 0.75"),
        CLEAN.replace("0.5 0.5 0.25 0.5", "0.375,0.25 0.625,0.25 0.625,0.75 0.375,0.75"),
    ],
)
def test_labels_as_people_save_them(tmp_path, text):
    write(write_yolo(tmp_path) / "labels/a.txt", text)
    assert splits_of(tmp_path)["train"]["a"] == [(1, 48, 16, 32, 32), (2, 24, 8, 16, 16)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b"1 64 32 10 10", "pixels"),
        (b"1 10 10 50 10 50 50", "pixels"),
        (b"10 0.5 0.5 0.1 0.1", "class 10, but the data set has classes 0 to 9"),
        (b"-1 0.5 0.5 0.1 0.1", "class -1"),
        (b"1.5 0.5 0.5 0.1 0.1", "class 1.5"),
        (b"car 0.5 0.5 0.1 0.1", "found 'car'"),
        (b"1 0.5 0.5 0.1", "expected 5 numbers.*found 4"),
        (b"1 0.5 0.5 0.1 0.1 0.9", "confidence"),
        (b"1 0.5 0.5 0.1 0.1 \xe9", "UTF-8"),
    ],
)
def test_a_wrong_row_is_named(tmp_path, row, message):
    write(write_yolo(tmp_path) / "labels/b.txt", CLEAN.encode() + b"\n" + row)
    with pytest.raises(InputError, match=rf"b\.txt, line 4: .*{message}"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    "paths",
    [
        "",
        "train: images/train\nval: images/val\ntest:",
        "train: ../images/train\nval: ../images/val\ntest: ../images/test",
        "path: ../set\ntrain: [images/train]\nvalid: ./images/val/",
        "path: /content/elsewhere\ntrain: images/train\nval: images/val",
        "train: C:\\Users\\me\\set\\images\\train\nval: /home/me/set/images/val",
        "train: train.txt\nval: lists/other.txt",
    ],
)
def test_paths_resolve_as_their_author_meant(root, paths):
    write(root / "train.txt", "./images/train/a.jpg\r\n\r\n")
    write(root / "lists/other.txt", "D:\\old\\images\\val\\b.jpg")
    file = write(root / "data.yaml", NAMES + paths)
    assert splits_of(file) == splits_of(root) == {"train": TRAIN, "val": VAL}


def test_a_yaml_elsewhere_follows_its_path(root):
    file = write(root.parent / "configs/drones.yml", NAMES + "path: ../set\ntrain: images/train\nval: images/val")
    assert splits_of(file) == {"train": TRAIN, "val": VAL}


def test_roboflow_paths_stay_inside_the_export(tmp_path):
    write_yolo(tmp_path / "train", VAL)
    (write_yolo(tmp_path / "export/train", TRAIN) / "classes.txt").unlink()
    write(tmp_path / "export/data.yaml", NAMES + "train: ../train/images\nval: ../valid/images\nroboflow: {version: 1}")
    assert splits_of(tmp_path / "export") == {"train": TRAIN}
    assert load_dataset(tmp_path / "export/train").classes == CLASSES


@pytest.mark.parametrize("names", ["[no, 1.10, 汽车, null, no]", "{4: no, 0: no, '1': 1.10, 2: 汽车, 3: null}"])
def test_class_names_stay_text(tmp_path, names):
    write(write_yolo(tmp_path, TRAIN) / "data.yaml", f"names: {names}\ntrain: images")
    assert load_dataset(tmp_path).classes == ("no", "1.10", "汽车", "null", "no (4)")


def test_nothing_in_a_yaml_is_run(root):
    mark = root / "ran"
    scripts = f"download: touch {mark}\nother: !!python/object/apply:os.system ['touch {mark}']\n"
    assert splits_of(write(root / "data.yaml", NAMES + scripts + "train: images/train")) == {"train": TRAIN}
    with pytest.raises(InputError, match="never run"):
        load_dataset(write(root / "data.yaml", NAMES + scripts + "train: absent"))
    assert not mark.exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("names: {1: a, 2: b}", "line 2: the classes must be numbered 0 to 1"),
        ("names:\n  0: a\n  0: b", "line 4: 0 is given twice"),
        ("names: [a, b]\nnc: 3", "line 3: nc is 3, but 2"),
        ("names: a, b", "line 2: names must be a list"),
        ("names:\n\t0: a", "line 3: not valid YAML"),
        ("nc: 999999999", "line 2: nc must be"),
        ("val: /old/valid/images", "line 2: val is /old/valid/images, but there is no"),
    ],
)
def test_a_wrong_yaml_is_named(root, text, message):
    with pytest.raises(InputError, match=rf"data\.yaml, {message}"):
        load_dataset(write(root / "data.yaml", "train: images/train\n" + text))


def test_keypoints_are_no_polygon(root):
    write(root / "labels/train/a.txt", "1 0.5 0.5 0.25 0.5 0.1 0.1 0.9 0.9")
    write(root / "data.yaml", NAMES + "train: images/train\nkpt_shape: [2, 2]")
    assert splits_of(root) == {"train": {"a": [(1, 48, 16, 32, 32)]}}


def test_labels_beside_their_images_with_darknet_lists(tmp_path):
    write_images(tmp_path / "obj", "ab", ".PNG")
    write_yolo_labels(tmp_path / "obj", TRAIN | VAL)
    assert load_dataset(tmp_path).classes == tuple("0123456789")
    write(tmp_path / "obj.names", "\r\n".join(CLASSES) + "\r\n\r\n")
    write(tmp_path / "train.txt", "data/obj/a.PNG")
    write(tmp_path / "valid.txt", "data/obj/b.PNG")
    assert splits_of(tmp_path) == {"train": TRAIN, "val": VAL} and load_dataset(tmp_path).classes == CLASSES
    write(tmp_path / "valid.txt", "data/obj/b.PNG\ndata/obj/z.PNG")
    with pytest.raises(InputError, match=r"valid\.txt, line 2: there is no image"):
        load_dataset(tmp_path)


def test_pairing_by_name(tmp_path, capsys):
    write_yolo(tmp_path, {"train": SCENES["a"]})
    write_images(tmp_path / "images", ["bare", "\u1100\u1161"])
    write_yolo_labels(tmp_path / "labels", {"lost": SCENES["a"], "\uac00": SCENES["b"]})
    dataset = load_dataset(tmp_path)
    assert scenes_of(dataset.splits["train"]) == {"train": SCENES["a"], "bare": [], "\u1100\u1161": SCENES["b"]}
    assert dropped_of(dataset) == {"label files with no image": 1} and "background" in capsys.readouterr().err
    write_images(tmp_path / "images", ["bare"], ".png")
    with pytest.raises(InputError, match="differ only in their suffix"):
        load_dataset(tmp_path)


def test_an_empty_line_among_class_names_is_refused(tmp_path):
    write(write_yolo(tmp_path) / "classes.txt", "car\n\nvan")
    with pytest.raises(InputError, match=r"classes\.txt, line 2"):
        load_dataset(tmp_path)
