"""Starting from weights: frozen layers, a lower rate, renamed classes, a teacher, and settings from a file."""

import shutil
from dataclasses import replace
from unittest import mock

import cv2
import pytest
import torch
import typer
import yaml
from safetensors.torch import load_file

from fastuav import Detector, InputError, cli, create_model
from fastuav.checkpoints.weights import Weights
from fastuav.data.identity import TrainingImages, file_digest
from fastuav.data.scenes import write_scenes
from fastuav.training.config import TrainConfig
from fastuav.training.run import Run

QUICK = {"epochs": 1, "batch": 3, "device": "cpu", "plots": False, "val": False, "warmup_epochs": 0}


def stop(*_):
    raise KeyboardInterrupt


@pytest.fixture(scope="module")
def renamed(weights, tmp_path_factory):
    """The same network, with other names for car and bus."""
    path = tmp_path_factory.mktemp("renamed") / "renamed.safetensors"
    start = Weights.load(weights)
    Weights(model=start.model, classes=("auto", "coach", "boat"), category_ids=(0, 1, 2), imgsz=64).save(path)
    return path


def test_every_option_at_once_resumes_bit_for_bit(scenes, weights, renamed, tmp_path, capsys):
    write_scenes(tmp_path / "more", {"train": 3}, size=96, seed=5)
    shutil.copy(scenes / "images/val/0000.jpg", tmp_path / "more")
    start = shutil.copy(renamed, tmp_path / "start.safetensors")
    options = QUICK | {"epochs": 2, "nominal_batch": 6, "optimizer": "AdamW", "freeze": 3, "pretrained_lr_share": 0.1}
    options |= {"box_loss": "nwd", "class_weights": "balanced", "class_map": {"auto": "car"}, "model": "yolov8n"}
    options |= {"weights": start, "teacher": weights, "unlabelled": tmp_path / "more"}
    whole = Detector().train(scenes, out=tmp_path / "whole", **options)
    said = capsys.readouterr().err
    for part in "on 9 images", "1 others there", "forget coach,", "New classes: bus", "optimizer=adamw, lr=0.001":
        assert part in said
    assert all(row["distill_loss"] > 0 and row["skipped"] == 0 for row in whole.history)
    assert "dfl_loss,distill_loss" in (whole.folder / "metrics.csv").read_text()

    with pytest.raises(KeyboardInterrupt):
        Detector().train(scenes, out=tmp_path / "broken", callbacks=[stop], **options)
    start.unlink()
    Detector.resume(tmp_path / "broken")
    torch.testing.assert_close(
        Run(tmp_path / "broken").load_checkpoint()[0], whole.load_checkpoint()[0], rtol=0, atol=0
    )


def test_unlabelled_images_have_no_loss_but_the_teachers(scenes, weights, tmp_path):
    """Without augmentation, one batch holds all images. With fixed statistics, no image affects another."""
    write_scenes(tmp_path / "more", {"train": 2}, size=96, seed=5)
    options = QUICK | {"augment": False, "teacher": weights, "precision": "fp32"}
    with mock.patch.object(torch.nn.BatchNorm2d, "train", lambda norm, _: torch.nn.Module.train(norm, False)):
        alone = Detector(weights).train(scenes, out=tmp_path / "a", **options | {"batch": 6})
        joined = Detector(weights).train(
            scenes, out=tmp_path / "b", unlabelled=tmp_path / "more", **options | {"batch": 8}
        )
    for column in "box_loss", "class_loss", "dfl_loss":
        assert joined.history[0][column] == pytest.approx(6 / 8 * alone.history[0][column], 1e-3)


def test_nothing_scored_is_learned_unnoticed_from_unlabelled_images_or_a_teacher(scenes, weights, tmp_path, capsys):
    write_scenes(tmp_path / "more", {"train": 2}, size=96, seed=5)
    for split in "train", "val":  # the next frames of two videos
        cv2.imwrite(str(tmp_path / f"more/{split}.jpg"), cv2.imread(str(scenes / f"images/{split}/0000.jpg"))[1:, 1:])
    seen = TrainingImages(seen=frozenset([file_digest(scenes / "images/val/0001.jpg")]))
    replace(Weights.load(weights), trained_on=seen).save(tmp_path / "teacher.safetensors")
    student, options = Detector("yolov8n"), QUICK | {"val": True, "imgsz": 64, "unlabelled": tmp_path / "more"}
    run = student.train(scenes, out=tmp_path / "run", teacher=tmp_path / "teacher.safetensors", **options)
    said, learned = capsys.readouterr().err, Weights.load(run.best).trained_on.seen
    assert [file_digest(tmp_path / f"more/{split}.jpg") in learned for split in ("train", "val")] == [True, False]
    assert "on 9 images" in said and "1 near-duplicates" in said and "teacher's weights were trained on 1 of" in said
    assert seen.seen < learned


def test_frozen_layers_and_their_statistics_stay_and_the_weights_open_anywhere(scenes, weights, tmp_path):
    run = Detector(weights).train(scenes, out=tmp_path, freeze=10, **QUICK)
    before, after = load_file(weights), load_file(run.last)
    for name in before:
        if name.startswith(tuple(f"model.{layer}." for layer in range(10))):
            assert torch.equal(before[name], after[name]), name
    for name in "model.12.cv1.conv.weight", "model.12.cv1.bn.running_mean":
        assert not torch.equal(before[name], after[name])
    assert Detector(run.last).model.model[0].conv.weight.requires_grad


def test_only_pretrained_parameters_take_the_lower_rate(scenes, renamed, tmp_path):
    options = QUICK | {"batch": 6, "model": "ada-yolo+msconv", "average_decay": 0}
    states = [
        Detector(renamed).train(scenes, out=tmp_path / str(share), pretrained_lr_share=share, **options)
        for share in (0, 0.25, 1)
    ]
    none, quarter, full = (load_file(run.last) for run in states)
    pretrained = states[0].load_checkpoint()[1]["pretrained"]
    old, new = "model.0.conv.weight", "model.28.cv3.0.2.bias"  # the second holds new classes
    assert old in pretrained and new not in pretrained and not any(name.startswith("model.5.") for name in pretrained)
    assert torch.equal(none[old], load_file(renamed)[old]) and torch.equal(none[new], full[new])
    assert (full[old] - none[old]).abs().max() > 1e-5
    torch.testing.assert_close(quarter[old], none[old].lerp(full[old], 0.25), rtol=0, atol=1e-7)


def test_a_class_map_carries_class_outputs_over(scenes, renamed, tmp_path, capsys):
    options = QUICK | {"lr": 0, "class_map": "coach=car, Coach=bus"}
    name, run = "model.28.cv3.0.2.weight", Detector(renamed).train(scenes, out=tmp_path, **options)
    assert torch.equal(load_file(run.last)[name], load_file(renamed)[name][[1, 1, 2]])
    assert "forget auto, of" in capsys.readouterr().err


def test_a_class_that_another_joins_keeps_its_own_output(scenes, weights, tmp_path, capsys):
    options = QUICK | {"lr": 0, "class_map": "boat=car"}
    name, run = "model.28.cv3.0.2.weight", Detector(weights).train(scenes, out=tmp_path, **options)
    assert torch.equal(load_file(run.last)[name], load_file(weights)[name])
    assert "forget" not in capsys.readouterr().err


def test_val_takes_the_class_map(scenes, weights, renamed):
    expected = Detector(weights).val(scenes)
    assert expected.ap50 > 0
    assert Detector(renamed).val(scenes, class_map="auto=car,coach=bus").per_class == expected.per_class
    with pytest.raises(InputError, match="both car and bus"):
        Detector(renamed).val(scenes, class_map="auto=car,auto=bus")


def test_classes_that_are_mapped_to_one_do_not_find_an_object_twice(scenes, weights):
    once, twice = Detector(weights).model, Detector(weights).model
    for model in once, twice:
        for tower in model.head.cv3:
            tower[2].weight.data[1], tower[2].bias.data[1] = tower[2].weight[0], tower[2].bias[0]
    scores = [
        Detector(model, classes=("car", "van", "boat"), imgsz=64).val(scenes, class_map=class_map, max_det=2000)
        for model, class_map in ((once, None), (twice, "van=car"))
    ]
    assert scores[0].per_class["car"] == scores[1].per_class["car"]
    assert scores[0].per_class["car"].ap50 > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "lion"}, "one of sgd, adamw"),
        ({"freeze": 29}, "at most 28"),
        ({"class_map": "car"}, "pairs such as"),
        ({"class_map": "lorry=car"}, "'lorry', which is not a class of the weights"),
        ({"class_map": "car=lorry"}, "'lorry', which is not a class of the data"),
        ({"class_weights": "car=-1"}, "must be a number"),
        ({"class_weights": {"lorry": 2}}, "not a class of the data"),
        ({"unlabelled": "."}, "--teacher"),
        ({"unlabelled": "gone", "teacher": "ada-yolo-thermal"}, "is not a folder"),
        ({"criterion": "mine"}, "not registered"),
        ({"criterion": "mine", "box_gain": 1}, "give it to your criterion"),
        ({"config": "gone.yaml"}, "gone.yaml"),
    ],
)
def test_wrong_options_are_refused_before_a_run_is_made(options, message, scenes, weights, tmp_path):
    with pytest.raises(InputError, match=message):
        Detector(weights).train(scenes, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_the_command_line_wins_over_a_config_and_a_runs_own_repeats_it(scenes, tmp_path):
    file, command = tmp_path / "mine.yaml", typer.main.get_command(cli.app)
    file.write_text(yaml.safe_dump(QUICK | {"model": "yolov8n", "imgsz": 64, "seed": 3, "flip": 0.1}) + "lr: 2e-2")
    command(["train", str(scenes), f"--config={file}", "--seed=0", f"--out={tmp_path / 'a'}"], standalone_mode=False)
    first = Run(tmp_path / "a")
    config = first.read_config()[1]
    assert (config.seed, config.flip, config.lr, config.val) == (0, 0.1, 0.02, False)
    again = Detector().train(scenes, config=first.folder / "config.yaml", out=tmp_path / "b")
    assert again.last.read_bytes() == first.last.read_bytes()

    other = TrainConfig.from_options({"config": first.folder, "optimizer": "adamw", "recipe": "ada-yolo"}).resolve()
    assert (other.lr, other.warmup_bias_lr, other.epochs, other.flip) == (0.001, 0, 300, 0.1)
    file.write_text("lr0: 0.1")
    with pytest.raises(InputError, match=r"mine\.yaml: .*'lr'"):
        Detector().train(scenes, config=file)


def test_the_recipe_for_small_objects_resumes_exactly_and_gives_way_to_another(scenes, renamed, tmp_path):
    options = {"recipe": "small-objects", "model": "yolov8n", "weights": renamed, "epochs": 2, "imgsz": 64}
    options |= {"val": False, "plots": False, "batch": 6}
    whole = Detector().train(scenes, out=tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        Detector().train(scenes, out=tmp_path / "broken", callbacks=[stop], **options)
    Detector.resume(tmp_path / "broken")
    assert Run(tmp_path / "broken").last.read_bytes() == whole.last.read_bytes()
    assert Detector(whole.last).info()["tile"]

    other = TrainConfig.from_options({"config": whole.folder, "recipe": "yolov8"}).resolve()
    assert (other.optimizer, other.lr, other.schedule, other.tile, other.imgsz) == ("sgd", 0.01, "linear", False, 64)
    whole.write_config(scenes, other)
    back = TrainConfig.from_options({"config": whole.folder, "recipe": "small-objects"}).resolve()
    assert (back.optimizer, back.lr, back.schedule, back.tile) == ("muon", 0.006, "one-cycle", True)


def test_another_recipe_takes_nothing_that_a_long_run_of_format_version_1_derived(tmp_path):
    stored = {"format_version": 1, "data": "scenes", "recipe": "ada-yolo", "epochs": 300, "batch": 8, "lr": 0.02}
    stored |= {"warmup_bias_lr": 0.1, "close_mosaic": 10, "nominal_batch": 64}  # that version knew only SGD
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(stored))
    short = TrainConfig.from_options({"config": tmp_path, "recipe": "small-objects"}).resolve(images=500)
    assert (short.lr, short.warmup_bias_lr, short.close_mosaic, short.nominal_batch) == (0.006, 0, 3, 8)
    assert TrainConfig.from_options({"config": tmp_path, "optimizer": "sgd"}).resolve().lr == 0.02
    assert Run(tmp_path).read_config()[1].optimizer == "sgd"


def test_a_backbone_of_ones_own_freezes_as_a_whole():
    from fastuav.training.start import frozen_layers
    from tests.training.test_own_models import Pyramid

    model = create_model("yolov8n", backbone=Pyramid())
    assert model.backbone.network in frozen_layers(model, 9)
    with pytest.raises(InputError, match="--freeze 9"):
        frozen_layers(model, 8)
