"""No image is scored that was trained on, or that is next to one that was, unless the user is told."""

import json
import shutil

import av
import cv2
import numpy as np
import pytest

from fastuav.data import similarity
from fastuav.data.groups import Groups
from fastuav.data.identity import TrainingImages, file_digest
from fastuav.data.load import load_dataset
from fastuav.data.splits import evaluation_split, training_split
from fastuav.data.summary import summarize
from fastuav.errors import InputError
from tests.support.labels import HEIGHT, SCENES, WIDTH, WRITERS, write, write_visdrone


def flight(seed, frames, step=6):
    """A camera that pans over random ground. With a step of its width, no two frames overlap."""
    noise = np.random.default_rng(seed).integers(256, size=(HEIGHT // 4, (WIDTH + frames * step) // 4 + 1))
    ground = cv2.resize(noise.astype(np.uint8), None, fx=4, fy=4)
    return [ground[:, frame * step : frame * step + WIDTH] for frame in range(frames)]


def save(folder, images, format="visdrone", rows=SCENES["a"]):
    WRITERS[format](folder, dict.fromkeys(images, rows))
    for path in folder.rglob("*.jpg"):
        if path.stem in images:
            cv2.imwrite(str(path), images[path.stem])
    return folder


def unrelated(count, seed=0, name="{}"):
    return {name.format(index): image for index, image in enumerate(flight(seed, count, WIDTH))}


def stems(samples):
    return {sample.path.stem for sample in samples}


def split_of(folder, **options):
    return training_split(load_dataset(folder), True, **options)


def checkpoint_of(split):
    return json.loads(json.dumps({"trained_on": split.trained_on.to_json(), "split": split.record, "history": [{}]}))


def shuffled_names(frames, pattern):
    numbers = np.random.default_rng(0).permutation(len(frames))
    return {pattern.format(number): frame for number, frame in zip(numbers, frames, strict=True)}


@pytest.mark.parametrize("pattern", ["img_{:04}", "{0}x{0}"])
@pytest.mark.parametrize(("clips", "bucket"), [(3, 1024), (5, 1024), (10, 32)])
def test_whole_clips_stay_on_one_side_whatever_their_names(tmp_path, clips, bucket, pattern, monkeypatch, capsys):
    monkeypatch.setattr(similarity, "_BUCKET", bucket)
    frames = [(clip, image) for clip in range(clips) for image in flight(clip, 10)]
    names = shuffled_names(frames, pattern)
    split = split_of(save(tmp_path, {name: image for name, (_, image) in names.items()}))
    assert not {names[stem][0] for stem in stems(split.train)} & {names[stem][0] for stem in stems(split.val)}
    assert 0.1 <= len(split.val) / len(frames) <= 0.4 and len(split.train) + len(split.val) == len(frames)
    assert "Related images stay on one side" in capsys.readouterr().err


@pytest.mark.parametrize(("step", "shuffled"), [(6, True), (6, False), (WIDTH, False)])
def test_a_single_clip_is_cut_into_stretches(tmp_path, step, shuffled, capsys):
    images = flight(0, 60, step)
    names = shuffled_names(range(60), "f{}") if shuffled else {f"f{frame}": frame for frame in range(60)}
    split = split_of(save(tmp_path, {name: images[frame] for name, frame in names.items()}))
    held = np.isin(range(60), [names[stem] for stem in stems(split.val)])
    assert 6 <= held.sum() <= 15 and np.diff(held).sum() <= 2
    assert ("cut into stretches" in capsys.readouterr().err) == (step < WIDTH)


@pytest.mark.parametrize("name", ["{:07}_00000_d_{:07}", "{}x_jpg.rf.{:032x}", "clip{}_frame_{:04}"])
def test_names_group_images_that_do_not_look_alike(tmp_path, name):
    split = split_of(save(tmp_path, {name.format(int(i) // 4, int(i)): image for i, image in unrelated(40).items()}))
    assert len(split.val) == 8
    assert not {stem.split("_")[0] for stem in stems(split.train)} & {stem.split("_")[0] for stem in stems(split.val)}


@pytest.mark.parametrize("name", ["DJI_2024050112{:04}_{:04}_T", "frame_{}_at_{}ms"])
def test_names_with_a_time_and_a_count_are_one_sequence(tmp_path, name):
    frames = {name.format(frame * 9 // 10, frame): frame for frame in range(60)}
    split = split_of(save(tmp_path, dict(zip(frames, flight(0, 60, WIDTH), strict=True))))
    held = np.isin(range(60), [frames[stem] for stem in stems(split.val)])
    assert 6 <= held.sum() <= 15 and np.diff(held).sum() <= 2


def test_unrelated_images_are_not_grouped_and_a_turned_copy_is(tmp_path):
    images = unrelated(30)
    images |= {"turned": images["3"][::-1, ::-1], "darker": images["7"] // 2}
    samples = load_dataset(save(tmp_path, images)).splits["train"]
    pairs = {frozenset(stems([samples[a], samples[b]])) for _, a, b in similarity.Thumbnails(samples).links()}
    assert pairs == {frozenset({"3", "turned"}), frozenset({"7", "darker"})}


def test_no_class_is_held_out_whole(tmp_path):
    for class_id, name in enumerate("abcde"):
        save(tmp_path, unrelated(8, class_id, name + "{}"), rows=[(class_id, 8, 8, 8, 8)])
    split = split_of(tmp_path)
    assert 8 <= len(split.val) <= 10 and np.bincount([sample.class_ids[0] for sample in split.train]).min() >= 4


def test_the_hold_out_is_the_same_in_every_format_and_is_what_val_scores(tmp_path):
    chosen = []
    for format in WRITERS:
        dataset = load_dataset(save(tmp_path / format, unrelated(20), format))
        val = training_split(dataset, validate=True).val
        chosen.append(stems(val))
        assert evaluation_split(dataset) == evaluation_split(dataset, "val") == ("held-out", val)
        assert evaluation_split(dataset, whole=True) == ("train", dataset.splits["train"])
        assert training_split(dataset, validate=False).train == dataset.splits["train"]
    assert all(each == chosen[0] for each in chosen)


@pytest.mark.parametrize("count", [2, 3, 4, 7, 20])
def test_identical_images_are_still_split_and_resumed(tmp_path, count):
    split = split_of(write_visdrone(tmp_path, dict.fromkeys(map(str, range(count)), SCENES["a"])))
    assert 1 <= len(split.val) <= count / 2
    assert stems(split_of(tmp_path, checkpoint=checkpoint_of(split)).val) == stems(split.val)
    assert stems(evaluation_split(load_dataset(tmp_path), trained_on=split.trained_on)[1]) == stems(split.val)


def test_one_image_cannot_be_split(tmp_path):
    with pytest.raises(InputError, match="--no-val"):
        split_of(save(tmp_path, unrelated(1)))


def test_training_never_takes_the_test_split(tmp_path):
    for seed, name in enumerate(("train", "test")):
        save(tmp_path / name, unrelated(5, seed))
    split = split_of(tmp_path)
    assert {sample.path.parts[-3] for sample in (*split.train, *split.val)} == {"train"}
    shutil.move(tmp_path / "train", tmp_path / "val")
    with pytest.raises(InputError, match="no train split"):
        split_of(tmp_path)


@pytest.mark.parametrize(("folder", "name"), [("DET-train", "train"), ("DET-val", "val"), ("DET-test-dev", "test")])
def test_weights_know_their_images_after_some_are_added_and_renamed(tmp_path, folder, name, capsys):
    root, images = tmp_path / folder, unrelated(10)
    dataset = load_dataset(save(root, images))
    assert evaluation_split(dataset)[0] == ("held-out" if name == "train" else name)
    split, everything = training_split(dataset, True), training_split(dataset, False).trained_on
    shutil.rmtree(root)
    dataset = load_dataset(save(root, {f"{stem}new": image for stem, image in images.items()} | unrelated(1, 1)))
    capsys.readouterr()

    scored_name, scored = evaluation_split(dataset, trained_on=split.trained_on)
    assert (scored_name, stems(scored)) == ("held-out", {f"{stem}new" for stem in stems(split.val)})
    assert "were trained on" not in capsys.readouterr().err
    evaluation_split(dataset, name, trained_on=split.trained_on)
    assert "trained on 8 of the 11 images" in capsys.readouterr().err
    assert evaluation_split(dataset, trained_on=everything)[0] == name
    assert "trained on 10 of the 11 images" in capsys.readouterr().err


def test_tuned_weights_remember_what_their_start_has_seen(tmp_path, capsys):
    first = training_split(load_dataset(save(tmp_path / "old", unrelated(4))), False).trained_on
    save(tmp_path / "new/train", unrelated(4, 1))
    save(tmp_path / "new/val", unrelated(2))
    shutil.copy(tmp_path / "old/images/0.jpg", tmp_path / "new/val/images/0.jpg")
    assert split_of(tmp_path / "new", start=first).trained_on.seen > first.seen
    assert "trained on 1 of the 2 images" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["copies", "near-duplicates", None])
def test_overlap_is_judged_by_content(tmp_path, kind, capsys):
    images = unrelated(8)
    save(tmp_path / "train", images)
    shared = {f"x{stem}": images[stem] // (1 if kind == "copies" else 2) for stem in "0123"} if kind else {}
    dataset = load_dataset(save(tmp_path / "val", unrelated(4, 1) | shared).parent)
    split = training_split(dataset, True)
    by_train = capsys.readouterr().err
    evaluation_split(dataset)
    for said in by_train, capsys.readouterr().err, " ".join(summarize(dataset)["advice"]):
        assert f"4 of the 8 val images are {kind}" in said if kind else "of training images" not in said
    evaluation_split(dataset, trained_on=split.trained_on)
    assert ("trained on 4 of the 8" in capsys.readouterr().err) == (kind == "copies")


def test_a_large_set_is_searched_for_near_duplicates_once_until_an_image_changes(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(similarity, "_SLOW_PIXELS", 0)
    images = unrelated(8)
    save(tmp_path / "train", images)
    for shared in "0123", "01":
        save(tmp_path / "val", unrelated(8, 1) | {stem: images[stem] // 2 for stem in shared})
        for searches, command in (True, split_of), (False, lambda folder: evaluation_split(load_dataset(folder))):
            command(tmp_path)
            said = capsys.readouterr().err
            assert f"{len(shared)} of the 8 val images are near-duplicates" in said
            assert ("Comparing 16 images" in said) == searches


def test_a_damaged_training_image_does_not_stop_val(tmp_path, capsys):
    path = save(tmp_path / "train", unrelated(2)) / "images/0.jpg"
    path.write_bytes(path.read_bytes()[:1000] + b"\xff\xd9")
    assert len(evaluation_split(load_dataset(save(tmp_path / "val", unrelated(2, 1)).parent))[1]) == 2
    assert "0.jpg: the image is damaged" in capsys.readouterr().err


def test_added_images_do_not_move_a_stored_hold_out(tmp_path):
    images = unrelated(10)
    first = split_of(save(tmp_path, images))
    save(tmp_path, unrelated(9, 1, "new{}") | {"twin": images[first.val[0].path.stem] // 2})
    resumed = split_of(tmp_path, checkpoint=checkpoint_of(first))
    assert stems(resumed.val) == stems(first.val) and resumed.scored_by("coco") == "coco"
    assert stems(resumed.train) == stems(first.train) | {f"new{index}" for index in range(9)}
    write(tmp_path / f"annotations/{first.val[0].path.stem}.txt", "1,1,9,9,1,1,0,0")
    assert split_of(tmp_path, checkpoint=checkpoint_of(resumed)).scored_by("coco") == "coco, validation set 2"
    for sample in first.val:
        sample.path.unlink()
    with pytest.raises(InputError, match="none of the images that this run held out"):
        split_of(tmp_path, checkpoint=checkpoint_of(first))


def test_a_run_of_format_1_keeps_its_hold_out(tmp_path, capsys):
    """The names and the hash are what that format's release gave for these images."""
    held_out, name_hash = {"8", "17", "13", "9"}, "5b7eb2cdfe3e40e5"
    dataset = load_dataset(save(tmp_path, unrelated(20)))
    split = split_of(tmp_path, checkpoint={"trained_on": name_hash, "history": [{}]})
    assert stems(split.val) == held_out and split.scored_by("coco") == "coco"
    assert stems(evaluation_split(dataset, trained_on=TrainingImages.from_json(name_hash))[1]) == held_out
    assert "trained" not in capsys.readouterr().err
    dataset = load_dataset(save(tmp_path, unrelated(1, 1, "new")))
    assert stems(split_of(tmp_path, checkpoint=checkpoint_of(split)).val) == held_out
    evaluation_split(dataset, trained_on=TrainingImages.from_json(name_hash))
    assert "may have been trained on" in capsys.readouterr().err


def test_digests_tell_large_uncompressed_files_with_a_flat_middle_apart(tmp_path):
    files = [write(tmp_path / f"{index}.bmp", bytes([index]).ljust(100_000, b"\0")) for index in range(2)]
    assert file_digest(files[0]) != file_digest(files[1])


def test_real_clips_under_shuffled_names(real_data, tmp_path):
    frames = []
    for clip, path in enumerate(sorted((real_data / "video").glob("*.mp4"))):
        with av.open(path) as video:
            for number, frame in zip(range(0, 100), video.decode(video=0), strict=False):
                if number % 4 == 0:
                    frames.append((clip, frame.to_ndarray(width=WIDTH, height=HEIGHT, format="bgr24")))
    names = shuffled_names(frames, "{}")
    samples = load_dataset(save(tmp_path, {name: image for name, (_, image) in names.items()})).splits["train"]
    roots = Groups(len(samples), similarity.Thumbnails(samples).links()).roots()
    assert len(set(roots)) == len({(root, names[s.path.stem][0]) for root, s in zip(roots, samples, strict=True)}) == 2
