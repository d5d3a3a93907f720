"""Red squares of 10 px on textured ground, seen by a known camera."""

import copy
import csv
import json
import threading
from collections import defaultdict
from dataclasses import replace
from unittest import mock

import av
import cv2
import motmetrics
import numpy as np
import pytest

import fastuav
from fastuav import cli
from fastuav.data import images as image_files
from fastuav.inference.tracking.camera_motion import CameraMotion
from tests.support import videos
from tests.support.boxes import from_rows

SIZE = 480, 320


class Squares:
    on_gpu, batch, tile_batch = False, 1, 1

    def detect(self, images, size, nms):
        return list(map(self.find, images))

    def find(self, image):
        stats = cv2.connectedComponentsWithStats(np.uint8(cv2.subtract(image[..., 2], image[..., 1]) > 110))[2][1:]
        return from_rows([[x, y, x + w, y + h, 0.8, 0] for x, y, w, h, _ in stats])


def ground(rng):
    grey = cv2.resize(rng.integers(60, 200, (70, 100), np.uint8), (1000, 700), interpolation=cv2.INTER_CUBIC)
    return cv2.cvtColor(grey, cv2.COLOR_GRAY2BGR)


def pose(degrees, x, y):
    """From the ground's pixels to a frame's."""
    return cv2.getRotationMatrix2D((500, 350), degrees, 1) + np.array([[0, 0, x - 260], [0, 0, y - 190]])


def flight(seed, frames=16, objects=12, textured=True):
    """Each frame, and its objects' centres. The camera jumps by 30 px and turns each time; a third of them move."""
    rng = np.random.default_rng(seed)
    scene = ground(rng) if textured else np.full((700, 1000, 3), 120, np.uint8)
    cells = rng.permutation(20)[:objects]
    places = np.column_stack([cells % 5, cells // 5]) * 44 + (412, 284) + rng.uniform(-8, 8, (objects, 2))
    speeds = rng.uniform(-0.4, 0.4, (objects, 2)) * (np.arange(objects) % 3 == 0)[:, None]
    images, truth = [], []
    for frame in range(frames):
        view = pose(frame + rng.uniform(-4, 4), (-1) ** frame * rng.uniform(15, 30), rng.uniform(-15, 15))
        images.append(cv2.warpAffine(scene, view, SIZE))
        truth.append(cv2.transform((places + frame * speeds)[None], view)[0])
        for x, y in truth[-1].round().astype(int):
            images[-1][y - 5 : y + 5, x - 5 : x + 5] = 20, 20, 240
    return images, truth


def boxes(centres, score=0.8, class_id=0, **more):
    rows = [[x - 5, y - 5, x + 5, y + 5, score, class_id] for x, y in centres]
    return replace(from_rows(rows), classes=("car", "van"), **more)


def assert_one_id_each(results, truth):
    ids = defaultdict(set)
    for found, centres in zip(results, truth, strict=True):
        assert len(found) == len(centres)
        for box, track_id in zip(found.xyxy, found.track_ids.tolist(), strict=True):
            ids[np.linalg.norm(centres - box.reshape(2, 2).mean(0), axis=1).argmin()].add(track_id)
    assert sorted(map(sorted, ids.values())) == [[number + 1] for number in range(len(truth[0]))]
    assert results[-1].track_counts == {"car": len(truth[0])}


def tracked(source, out=None, **options):
    return list(videos.stream(source, out, Squares(), **{"track": True, "imgsz": 480} | options))


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    images, truth = flight(0)
    path = tmp_path_factory.mktemp("clip") / "flight.mp4"
    with av.open(path, "w") as container:
        video = container.add_stream("libx264", 30, {"crf": "14", "preset": "ultrafast"}, width=SIZE[0], height=SIZE[1])
        for image in images:
            container.mux(video.encode(av.VideoFrame.from_ndarray(image, "bgr24")))
        container.mux(video.encode())
    return path, images, truth


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("objects", "textured"), [(1, True), (20, True), (12, False), (1, False)])
def test_ids_hold_where_boxes_never_overlap_from_frame_to_frame(seed, objects, textured):
    images, truth = flight(seed, objects=objects, textured=textured)
    assert (abs(np.diff(truth, axis=0)).max(2) > 10).all()
    assert_one_id_each(tracked(images), truth)


@pytest.mark.parametrize("view", [(0, 0, 0), (3, 25, -10), (-12, 60, 40), (90, 20, 0), (0, 150, 0)])
def test_the_camera_is_followed_to_within_half_a_pixel(view):
    scene, camera, none = ground(np.random.default_rng(0)), CameraMotion(), np.zeros((0, 4))
    assert camera.update(cv2.warpAffine(scene, pose(0, 0, 0), SIZE), none) is None
    motion = camera.update(cv2.warpAffine(scene, pose(*view), SIZE), none)
    points = np.array([[[450.0, 300], [550, 400]]])
    moved = cv2.perspectiveTransform(cv2.transform(points, pose(0, 0, 0)) + 0.5, motion) - 0.5  # pixel centres
    np.testing.assert_allclose(moved, cv2.transform(points, pose(*view)), atol=0.5)


def test_objects_that_cross_while_one_is_hidden_keep_their_ids():
    tracker = fastuav.Tracker()
    for frame in range(60):
        centres = [(20 + 3 * frame, 50), (200 - 3 * frame, 52)][: 1 if 20 < frame < 40 else 2]
        assert tracker.update(boxes(centres)).track_ids.tolist() == [1, 2][: len(centres)]


@pytest.mark.parametrize(("seconds", "track_id"), [(4, 1), (6, 2)])
def test_a_lost_object_is_remembered_for_five_seconds(seconds, track_id):
    tracker = fastuav.Tracker()
    for frame in range(30 + 10 * seconds):
        tracker.update(boxes([(50, 50)] * (frame < 30), time=frame / 10))
    found = tracker.update(boxes([(50, 50)], time=3 + seconds))
    assert (found.track_ids.tolist(), found.track_counts) == ([track_id], {"car": track_id})


def test_an_object_that_left_does_not_pass_its_id_to_one_that_enters():
    tracker = fastuav.Tracker()
    for frame in range(80):
        centres = [(x, 50) for x in (20 - frame, frame - 50) if x > 5]
        found = tracker.update(boxes(centres, size=(100, 100)))
    assert found.track_counts == {"car": 2}


def test_an_object_counts_once_under_its_usual_class_and_a_flicker_not_at_all():
    tracker = fastuav.Tracker()
    for frame in range(10):
        parts = [boxes([(50, 50)], 0.8, frame in (0, 9)), boxes([(50.5, 50)], 0.5, frame not in (0, 9))]
        found = tracker.update(fastuav.Detections.concatenate([*parts, boxes([(200, 90)] * (frame == 4), 0.4)]))
        assert found.track_ids.tolist() == [1, -1, -1][: len(found)]
    assert found.track_counts == {"car": 1}


def test_a_weak_box_continues_a_track_but_starts_none():
    tracker = fastuav.Tracker()
    tracker.update(boxes([(50, 50)]))
    for _ in range(20):
        assert tracker.update(boxes([(50, 50), (90, 20)], 0.15)).track_ids.tolist() == [1, -1]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.filterwarnings("error")
def test_any_boxes_in_any_frames_come_back_unchanged_with_no_id_twice(seed):
    rng, tracker, seen = np.random.default_rng(seed), fastuav.Tracker(), set()
    for _ in range(30):
        count, shape = rng.choice([0, 1, 5, 60]), [(1, 1), (3, 900), (64, 96), (64, 96)][rng.integers(4)]
        corners = rng.choice([0, 5, 9, 40, -3, np.nan], (count, 2), p=[0.3, 0.2, 0.2, 0.2, 0.05, 0.05])
        xyxy = np.hstack([corners, corners + rng.choice([0, 1, 10, 500], (count, 2))])
        given = fastuav.Detections(xyxy=xyxy, scores=rng.random(count), class_ids=rng.integers(3, size=count))
        found = tracker.update(given, rng.integers(0, 256, shape, np.uint8))
        ids = found.track_ids[found.track_ids != -1].tolist()
        seen.update(ids)
        assert found.xyxy is xyxy and len(set(ids)) == len(ids)
        assert seen == set(range(1, 1 + sum(found.track_counts.values())))


def test_a_tracker_refuses_what_is_not_the_next_frame():
    tracker = fastuav.Tracker()
    tracker.update(boxes([], time=2.0))
    with pytest.raises(fastuav.InputError, match="new Tracker for each video"):
        tracker.update(boxes([], time=0.0))
    with pytest.raises(fastuav.InputError, match=r"\[found\] ="):
        tracker.update([boxes([])])
    with pytest.raises(fastuav.InputError, match="belong to an image"):
        tracker.update(boxes([], size=(9, 9)), np.zeros((5, 5, 3), np.uint8))


@pytest.mark.parametrize("stride", [1, 3])
def test_each_video_starts_afresh_and_is_counted(clip, stride, capsys):
    path, _, truth = clip
    results, truth = tracked([path, path], vid_stride=stride), truth[::stride]
    assert_one_id_each(results[: len(truth)], truth)
    assert_one_id_each(results[len(truth) :], truth)
    assert capsys.readouterr().err.count(f"Tracked 12 objects in {path}: 12 car") == 2


def test_ids_hold_across_tiles(clip):
    assert_one_id_each(tracked(clip[0], tile=True, imgsz=192, whole_frame=False), clip[2])


def test_ids_reach_the_table_and_the_movie(clip, tmp_path):
    results = tracked(clip[0], tmp_path)
    with (tmp_path / "flight.csv").open() as table:
        assert [int(row["track_id"]) for row in csv.DictReader(table)] == [i for r in results for i in r.track_ids]
    with av.open(tmp_path / "flight.mp4") as movie:
        shown = next(movie.decode()).to_ndarray(format="bgr24")
    other = replace(results[0], track_ids=results[0].track_ids + 70)
    assert cv2.norm(shown, results[0].draw()) < cv2.norm(shown, other.draw())


def test_ids_reach_the_other_formats(clip, tmp_path):
    for name in "coco", "visdrone", "geojson":
        ids = [i for found in tracked(clip[0], tmp_path / name, format=name, vid_stride=8) for i in found.track_ids]
    assert [row["track_id"] for row in json.loads((tmp_path / "coco/predictions.json").read_text())] == ids
    assert np.loadtxt(tmp_path / "visdrone/flight.txt", delimiter=",")[:, 1].tolist() == ids
    features = json.loads(next((tmp_path / "geojson").glob("*.geojson")).read_text())["features"]
    assert [feature["properties"]["track_id"] for feature in features] == ids


def test_videos_and_folders_of_frames_give_mot_files_that_an_evaluator_reads(clip, tmp_path):
    path, images, truth = clip
    folders = [tmp_path / "a/img1", tmp_path / "b"]
    for folder in folders:
        folder.mkdir(parents=True)
        for number, image in enumerate(images):
            cv2.imwrite(folder / f"{number}.bmp", image)  # by name, 10 comes before 2
    results = tracked([*folders, path], tmp_path / "out", format="mot", track=False)
    assert [found.path.stem for found in results[:16]] == list(map(str, range(16)))
    for place, name in enumerate(["a", "b", "flight"]):
        own = results[16 * place : 16 * place + 16]
        assert_one_id_each(own, truth)
        rows = motmetrics.io.loadtxt(tmp_path / f"out/{name}.txt")
        assert rows.index.tolist() == [(found.frame + 1, i) for found in own for i in found.track_ids]
        low, high = np.hsplit(np.vstack([found.xyxy for found in own]), 2)
        np.testing.assert_allclose(rows[["X", "Y", "Width", "Height"]], np.hstack([low - 1, high - low]))  # its shift
    with pytest.raises(fastuav.InputError, match=r"b\.txt"):
        tracked(folders[1], tmp_path / "out", format="mot")


def test_a_folder_of_frames_is_decoded_once_also_where_the_network_shrinks_it(clip, tmp_path):
    images, truth = clip[1][:6], clip[2][:6]
    for number, image in enumerate(images):
        cv2.imwrite(tmp_path / f"{number}.bmp", cv2.resize(image, None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST))
    with mock.patch.object(image_files, "_decode", wraps=image_files._decode) as decode:
        assert_one_id_each(tracked(tmp_path), 2 * np.array(truth))
    assert decode.call_count == len(images)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_a_folder_of_16_bit_frames_keeps_its_contrast_when_something_warm_enters(suffix, tmp_path):
    class Seeing(Squares):
        def find(self, image):
            seen.append(image)
            return super().find(image)

    seen, cold = [], np.tile(np.arange(7000, 7096, dtype=np.uint16), (64, 1))
    warm = cv2.rectangle(cold.copy(), (0, 0), (5, 5), 7120, -1)
    for folder, frames in ("a", [cold, warm]), ("b", [warm]):
        (tmp_path / folder).mkdir()
        for number, frame in enumerate(frames):
            cv2.imwrite(tmp_path / f"{folder}/{number}.{suffix}", frame)
    results = list(videos.stream([tmp_path / "a", tmp_path / "b"], None, Seeing(), track=True))
    assert [image[-1, -1, 0] for image in seen] == [255, 255, round(255 * 95 / 120)]
    np.testing.assert_array_equal([found.image() for found in results], seen)


@pytest.mark.parametrize(("between", "ids"), [("cut", [3, 4]), ("black", [1, 2]), ("blur", [1, 2])])
def test_a_cut_ends_all_tracks_but_a_spoilt_frame_does_not(between, ids):
    one, other = (cv2.warpAffine(ground(np.random.default_rng(seed)), pose(0, 0, 0), SIZE) for seed in range(2))
    after = {"cut": [other, other], "black": [0 * one, one], "blur": [cv2.blur(one, (45, 45)), one]}[between]
    tracker = fastuav.Tracker()
    for image in one, one, one, *after:
        found = tracker.update(boxes([(50, 50), (200, 90)]), image)
    assert (found.track_ids.tolist(), found.track_counts) == (ids, {"car": ids[-1]})


@pytest.mark.parametrize(("away", "ids"), [(1, [1, 2]), (4, [1, 2]), (6, [4, 5])])
def test_tracks_go_on_if_their_scene_returns_within_five_seconds(away, ids):
    one, other = (cv2.warpAffine(ground(np.random.default_rng(seed)), pose(0, 0, 0), SIZE) for seed in range(2))
    here = one, np.array([(50, 50), (200, 90)])
    back = np.roll(one, 12, axis=1), here[1] + (12, 0)
    tracker = fastuav.Tracker()
    for frame, (image, centres) in enumerate([here] * 3 + [(other, [(300, 200)])] * away + [back] * 2):
        found = tracker.update(boxes(centres, time=0.9 * frame), image)
    assert (found.track_ids.tolist(), found.track_counts) == (ids, {"car": max(3, *ids)})


def test_a_switch_from_white_hot_to_black_hot_is_no_cut():
    white_hot, tracker = cv2.warpAffine(ground(np.random.default_rng(0)), pose(0, 0, 0), SIZE), fastuav.Tracker()
    for image in [white_hot] * 3 + [255 - white_hot] * 2:
        found = tracker.update(boxes([(50, 50)]), image)
    assert found.track_counts == {"car": 1}


def test_a_live_source_that_is_stopped_is_counted(clip, capsys):
    frames = videos.stream((image for image in clip[1]), None, Squares(), track=True, imgsz=480)
    next(frames)
    frames.close()
    assert "Tracked 12 objects in the frames: 12 car" in capsys.readouterr().err


def test_calls_on_one_frame_each_continue_their_tracks_in_each_thread(clip, weights, monkeypatch):
    monkeypatch.setattr("fastuav.detector.load_backend", lambda *_, **__: Squares())
    detector, (_, images, truth) = fastuav.Detector(weights), clip

    def call(image, detector=detector):
        return detector.predict(image, track=True, imgsz=480)[0]

    results = [replace(found, track_counts={"car": sum(found.track_counts.values())}) for found in map(call, images)]
    assert_one_id_each(results, truth)
    elsewhere = [call(images[0], copy.deepcopy(detector))]
    thread = threading.Thread(target=lambda: elsewhere.append(call(images[0])))
    thread.start()
    thread.join()
    assert [found.frame for found in (*elsewhere, call([images[0]]), call(images[0][:200]))] == [0, 0, 16, 0]
    assert detector.predict(images[0])[0].track_ids is None


def test_the_command_tracks(clip, weights, tmp_path, capsys):
    arguments = ["predict", str(weights), str(clip[0]), "--track", "--vid-stride", "8", "--out", str(tmp_path)]
    cli.app(arguments, standalone_mode=False)
    assert "track_id" in (tmp_path / "flight.csv").read_text() and "Tracked" in capsys.readouterr().err
    with pytest.raises(fastuav.InputError, match="--unique"):
        fastuav.Detector(weights).predict(clip[0], track=True, unique=True)
