"""Runs the manual's examples among small stand-ins for the files that they name."""

import re
import shlex
import shutil
from pathlib import Path
from unittest import mock

import av
import pytest
import typer
from PIL import Image

import fastuav
from docs import reference
from docs.figures import speed as speed_chart
from fastuav import cli
from fastuav.data.images import list_images, read_image, write_image
from fastuav.experiments import speed
from fastuav.models.registry import registered
from fastuav.training import criterion
from fastuav.training.config import TrainConfig
from tests.support.labels import HEIGHT, SCENES, WIDTH, write_json, write_visdrone
from tests.support.oracle import save_checkpoint, ultralytics_model

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", *sorted((ROOT / "docs/kernels").glob("*.md"))]
# These take minutes, and have tests of their own. Here their command lines are only parsed.
LONG_COMMANDS = "ablate", "demo", "doctor"
# These are run by tests/integrations and test_export.py.
RUN_ELSEWHERE = "YOLO(", "torch.export.export("


def examples(page):
    """Each Python block, and the arguments of each fastuav command, in the page's order."""
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        if language == "python" and not any(mark in block for mark in RUN_ELSEWHERE):
            yield block
        elif language in ("sh", "bash"):
            yield from (shlex.split(line, comments=True) for line in re.findall(r"^fastuav ([^&\n]*)", block, re.M))


@pytest.fixture(scope="module")
def short_training():
    read = TrainConfig.from_options.__func__
    short = classmethod(lambda cls, options: read(cls, options | {"epochs": 1, "imgsz": 64, "plots": False}))
    with mock.patch.object(TrainConfig, "from_options", short):
        yield


@pytest.fixture(scope="module")
def stand_ins(short_training, scenes, tmp_path_factory):
    home = tmp_path_factory.mktemp("reader")
    for split in "train", "val":
        labels = {f"{split}{stem}": rows for stem, rows in SCENES.items()}
        folder = write_visdrone(home / f"VisDrone/VisDrone2019-DET-{split}", labels)
        for blank, scene in zip(list_images(folder / "images"), list_images(scenes / "images" / split), strict=False):
            write_image(blank, read_image(scene, WIDTH)[:HEIGHT])
    val = shutil.copytree(home / "VisDrone/VisDrone2019-DET-val", home / "VisDrone2019-DET-val")
    detector = fastuav.Detector("ada-yolo")
    best = detector.train(home / "VisDrone", out=home / "runs/ada-yolo").best
    detector.predict(val, out=home / "results", format="visdrone", conf=0.001)
    for name in "best", "ada", "baseline":
        (home / f"{name}.safetensors").hardlink_to(best)
    for name in "yolov8n", "yolov8s", "yolo11n":
        model = ultralytics_model(name, 3)
        model.names = dict(enumerate(["person", "car", "motorcycle"]))
        save_checkpoint(model, home / f"{name}.pt")

    pixels = read_image(next((val / "images").iterdir()), 720).repeat(2, axis=0)[:448]
    for name in "photo.jpg", "flight/1.jpg", "more/a/1.jpg", "new/images/1.jpg", "val/1.jpg", "mosaic.tif":
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        write_image(home / name, pixels if name == "photo.jpg" else pixels[:96, :96])
    categories = [{"id": place, "name": name} for place, name in enumerate(detector.classes)]
    image = {"id": 1, "file_name": "1.jpg", "width": 96, "height": 96}
    box = {"id": 1, "image_id": 1, "category_id": 0, "bbox": [1, 1, 9, 9]}
    write_json(home / "annotations/val.json", {"images": [image], "annotations": [box], "categories": categories})
    with av.open(home / "flight.mp4", "w") as video:
        stream = video.add_stream("libx264", rate=30, width=64, height=64)
        video.mux(stream.encode(av.VideoFrame.from_ndarray(pixels[:64, :64].copy(), "bgr24")) + stream.encode())
    return home


@pytest.mark.parametrize("page", [page for page in MANUAL if any(examples(page))], ids=lambda page: page.name)
@mock.patch.dict(registered)
@mock.patch.dict(criterion.registered)
def test_the_examples_run(page, stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "reader"))
    for text, name in re.findall(r"```yaml\n(# (\S+)\n.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        Path(name).write_text(text.replace("seeds: 3", "seeds: 2"))
    for name, value in {"_IMAGES": 1, "_WARMUP_PASSES": 0, "_MIN_PASSES": 1, "_MIN_SECONDS": 0}.items():
        monkeypatch.setattr(speed, name, value)
    program, names = typer.main.get_command(cli.app), {"fastuav": fastuav}
    for example in examples(page):
        if isinstance(example, str):
            exec(example, names)
        elif example[0] in LONG_COMMANDS or "ada/" in example[1]:  # the second scores what an ablation left
            assert program.commands[example[0]].make_context(example[0], example[1:]).args == []
        else:
            assert not program(example, standalone_mode=False), example


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def prose(file):
        return re.sub(r"```.*?```", "", file.read_text(encoding="utf-8"), flags=re.DOTALL)

    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings], name


@pytest.mark.parametrize("page", reference.PAGES, ids=lambda page: page.name)
def test_the_reference_is_up_to_date(page):
    assert page.read_text(encoding="utf-8") == reference.PAGES[page](), "run: python -m docs.reference"


def test_the_reference_has_every_public_name_and_every_op_that_the_manual_shows():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES if page.name != "CHANGELOG.md")
    ops = re.findall(r"fastuav\.ops\.(?:\w+\.)?(\w+)", text)
    listed = re.findall(r"^### `(\w+)`", (ROOT / "docs/api.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert {*fastuav.__all__, *fastuav.ops.__all__, *ops} - {"ops"} <= set(listed)


def test_the_speed_chart_shows_the_figures_of_the_benchmarks_page():
    with Image.open(ROOT / "docs/figures/speed.png") as chart:
        assert chart.info["Description"] == str(speed_chart.ratios()), "run: python -m docs.figures --only speed"
