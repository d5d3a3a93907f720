"""Each object once, on surveys of a car park with known truth."""

import json
import pickle
from dataclasses import replace

import cv2
import numpy as np
import pytest

from fastuav import Detections
from fastuav.geo import overlaps
from fastuav.geo.align import align, find_features
from fastuav.geo.headings import check_headings
from fastuav.geo.unique import unique
from tests.support.survey import Pose, metres_from, results_of, sight, write_photo
from tests.support.videos import SquareFinder, scene, stream, write_video

METRES = 0.15
# Two rows of twelve identical cars, 1.8 m wide in bays of 2.4 m.
BAYS = np.array([(25 + 2.4 * bay, north) for north in (-30, -42) for bay in range(12)])
CARS = BAYS[:, None] + np.array([[-1, 1], [1, 1], [1, -1], [-1, -1]]) * (0.9, 2.2)
LINES = [Pose(east, north, 30, yaw) for north, yaw in [(-30, 80), (-42, -130)] for east in (28, 39, 50)]


@pytest.fixture(scope="module")
def car_park():
    noise = np.random.default_rng(0).integers(0, 255, (120, 130), np.uint8)
    ground = cv2.cvtColor(cv2.resize(noise, None, fx=4, fy=4, interpolation=cv2.INTER_CUBIC), cv2.COLOR_GRAY2BGR)
    return cv2.fillPoly(ground, (CARS * (1, -1) / METRES).astype(np.int32), (200, 60, 60))


def survey(folder, ground, poses, tags=None, missed=lambda photo, cars: cars < 0):
    """The steps' input. A box's score tells its car."""
    photos = []
    for number, (pose, tagged) in enumerate(zip(poses, tags or poses, strict=True)):
        path = write_photo(folder / f"{number}.jpg", tagged, pose.view(ground, METRES))
        boxes, cars = sight(pose, CARS, 1.4)
        kept = ~missed(number, cars)
        photos.append((path, pose.size, boxes[kept], (cars[kept] + number) % 7 // 6, cars[kept] / 100))
    return results_of(photos)


def cars_in(results):
    return sorted(round(100 * score) for result in results for score in result.found.scores)


@pytest.mark.parametrize("seed", range(2))
def test_each_car_once_though_gps_errs_by_more_than_a_bay(seed, car_park, tmp_path, capsys):
    rng = np.random.default_rng(seed)
    tags = [replace(pose, east=pose.east + rng.uniform(-3, 3), yaw=pose.yaw + rng.normal(0, 2)) for pose in LINES]
    before = list(survey(tmp_path, car_park, LINES, tags, lambda _, cars: rng.random(len(cars)) < 0.2))
    after = list(unique(iter(before)))
    assert cars_in(after) == list(range(24))
    assert [result.found.path for result in after] == [result.found.path for result in before]
    for found in (result.found for result in after):
        assert found.sightings.tolist() == [cars_in(before).count(round(100 * score)) for score in found.scores]
    [said] = capsys.readouterr().err.splitlines()
    assert said.startswith(f"24 unique objects among {len(cars_in(before))} boxes in 6 images: ")


@pytest.mark.parametrize("yaw", [0, 45])
def test_neighbours_stay_apart_where_each_photo_finds_every_other_car(yaw, car_park, tmp_path):
    poses = [Pose(east, -36, 30, yaw) for east in (34, 42)]
    before = list(survey(tmp_path, car_park, poses, missed=lambda photo, cars: cars % 2 == photo))
    assert len(cars_in(before)) > 18
    assert cars_in(unique(iter(before))) == cars_in(before)


@pytest.mark.parametrize("also_whole", [True, False])
def test_a_box_on_part_of_a_car_is_no_second_car(also_whole, car_park, tmp_path):
    first, second = survey(tmp_path, car_park, [Pose(east, -36, 36) for east in (36, 40)])
    whole = second.found
    half = replace(whole, xyxy=whole.xyxy - (whole.xyxy[:, 3:] - whole.xyxy[:, 1:2]) * (0, 0, 0, 0.45))
    found = Detections.concatenate([whole, half]) if also_whole else half
    first, second = (
        result._replace(found=replace(each, class_ids=0 * each.class_ids))
        for result, each in ((first, first.found), (second, found))
    )
    assert cars_in(unique(iter([first, second]))) == list(range(24))
    assert len(cars_in(unique(iter([second])))) == len(whole)


def test_oblique_views_are_merged(car_park, tmp_path):
    poses = [Pose(east, -62, 30, 0, -50) for east in (32, 44)]
    assert cars_in(unique(survey(tmp_path, car_park, poses))) == list(range(24))


def test_a_photo_turned_against_its_tags_is_named_merged_and_not_trusted(car_park, tmp_path, capsys):
    poses = [Pose(east, -36, 36) for east in (34, 38, 42, 44)]
    after = list(unique(survey(tmp_path, car_park, poses, [replace(poses[0], yaw=180), *poses[1:]])))
    assert cars_in(after) == list(range(24))
    assert len(after[0].found) == 0
    said = capsys.readouterr().err
    assert "Pixels and tags disagree in 3 pairs" in said
    assert said.count("0.jpg and") == 3


@pytest.mark.parametrize("errors", [(180, 180), (0, 100), (-70, 0)])
def test_a_wrong_heading_is_corrected_from_pixels_and_gps(errors, car_park, tmp_path, capsys):
    poses = [Pose(30, -40, 30, 20), Pose(45, -33, 30, -150)]
    tags = [replace(pose, yaw=pose.yaw + error) for pose, error in zip(poses, errors, strict=True)]
    after = list(unique(survey(tmp_path, car_park, poses, tags)))
    assert f"headings of {np.count_nonzero(errors)} photos" in capsys.readouterr().err
    for pose, result in zip(poses, after, strict=True):
        found = pickle.loads(pickle.dumps(result.found))[:3]
        np.testing.assert_allclose(metres_from(found.locate(pose.project(BAYS))), BAYS, atol=0.3)


@pytest.mark.parametrize(("step", "wrong"), [(12, ()), (12, (1,)), (12, (0, 1, 2)), (4, range(7))])
def test_positions_get_corrected_headings_without_unique_too(step, wrong, car_park, tmp_path, capsys):
    poses = [Pose(east, -36, 30, 70) for east in range(26, 51, step)]
    survey(tmp_path, car_park, poses, [replace(pose, yaw=70 + 180 * (n in wrong)) for n, pose in enumerate(poses)])
    for pose, found in zip(poses, stream(tmp_path, positions=True), strict=True):
        np.testing.assert_allclose(metres_from(found.locate(pose.project(BAYS))), BAYS, atol=0.3)
    said = capsys.readouterr().err
    assert f"headings of {len(wrong)} photos" in said and "disagree" not in said if wrong else not said


def test_right_headings_are_kept_over_a_pattern_that_repeats(tmp_path, capsys):
    north, east = np.mgrid[:900, :1500]
    panels = (north % 80 < 40) & (north % 80 % 20 < 18) & (east % 260 < 240) & (east % 260 % 12 < 10)
    noise = cv2.resize(np.random.default_rng(0).normal(0, 1, (180, 300)), (1500, 900), interpolation=cv2.INTER_CUBIC)
    farm = cv2.cvtColor(np.where(panels, 190, 110 + noise).astype(np.uint8), cv2.COLOR_GRAY2BGR)
    poses = [Pose(east, -62, 30, 90) for east in (40, 54, 68)]  # 14 m ahead looks like 12 m back
    for number, pose in enumerate(poses):
        write_photo(tmp_path / f"{number}.jpg", pose, pose.view(farm, 0.1))
    for pose, found in zip(poses, stream(tmp_path, positions=True), strict=True):
        np.testing.assert_allclose(metres_from(found.locate(pose.project(BAYS))), BAYS, atol=0.3)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("option", ["positions", "unique"])
@pytest.mark.parametrize(("height", "step"), [(25, 12), (30, 14)])
def test_right_headings_are_kept_over_identical_roofs_on_bare_ground(height, step, option, tmp_path):
    rng = np.random.default_rng(0)
    ground = 110 + cv2.resize(rng.normal(0, 1, (300, 400)), (2000, 1500), interpolation=cv2.INTER_CUBIC)
    roof = cv2.resize(rng.uniform(30, 230, (10, 12)), (120, 100), interpolation=cv2.INTER_NEAREST)
    for y, x in np.ndindex(5, 7):
        ground[280 * y : 280 * y + 100, 280 * x : 280 * x + 120] = roof
    ground = cv2.cvtColor(ground.astype(np.uint8), cv2.COLOR_GRAY2BGR)
    poses = [Pose(40 + step * number, -62, height, 90, size=(320, 240)) for number in range(6)]
    for number, pose in enumerate(poses):
        write_photo(tmp_path / f"{number}.jpg", pose, pose.view(ground, 0.1))
    assert [overlaps.camera_of(found).yaw for found in stream(tmp_path, **{option: True})] == [90] * 6


def test_tags_that_no_heading_explains_are_reported_without_unique_too(car_park, tmp_path, capsys):
    poses = [Pose(east, -36, 30) for east in (30, 45)]
    survey(tmp_path, car_park, poses, [replace(pose, height=70) for pose in poses])
    list(stream(tmp_path, positions=True))
    said = capsys.readouterr().err
    assert "disagree in 1 pairs" in said and "corrected" not in said


def test_a_jump_of_gps_is_not_taken_for_a_wrong_heading(car_park, tmp_path, capsys):
    poses = [Pose(east, -36, 30) for east in (30, 45)]
    list(unique(survey(tmp_path, car_park, poses, [poses[0], replace(poses[1], east=42, north=-26)])))
    said = capsys.readouterr().err
    assert "disagree" in said
    assert "corrected" not in said


def test_photos_that_wait_for_the_check_of_their_headings_survive_ctrl_c(car_park, tmp_path):
    def interrupted():
        for result in survey(tmp_path, car_park, [Pose(east, -36, 30) for east in (30, 32)]):
            yield result._replace(decoded=cv2.imread(result.found.path))
        raise KeyboardInterrupt

    after = []
    with pytest.raises(KeyboardInterrupt):
        after.extend(check_headings(interrupted()))
    assert [result.found.path.name for result in after] == ["0.jpg", "1.jpg"]


@pytest.mark.parametrize(("error", "format"), [(KeyboardInterrupt, "geojson"), (OSError, "image")])
def test_a_flight_that_stops_early_keeps_its_photos_so_far(error, format, car_park, tmp_path, capsys):
    class Failing(SquareFinder):
        left = 3

        def find(self, image):
            self.left -= 1
            if self.left < 0:
                raise error
            return super().find(scene(0))

    survey(tmp_path, car_park, LINES)
    with pytest.raises(error):
        list(stream(sorted(tmp_path.glob("*.jpg")), tmp_path / "out", Failing(), format=format, unique=True))
    assert "among 3 boxes in 3 images" in capsys.readouterr().err
    if format == "image":
        assert len([*tmp_path.glob("out/*.jpg")]) == 3
    else:
        features = json.loads((tmp_path / "out/predictions.geojson").read_text())["features"]
        assert sum(feature["properties"]["sightings"] for feature in features) == 3


def test_ctrl_c_while_aligning_keeps_every_box(car_park, tmp_path, capsys, monkeypatch):
    def two_photos(photos):
        yield 0, [1]
        raise KeyboardInterrupt

    monkeypatch.setattr("fastuav.geo.unique.neighbours", two_photos)
    before, after = list(survey(tmp_path, car_park, LINES[:3])), []
    with pytest.raises(KeyboardInterrupt):
        after.extend(unique(iter(before)))
    assert sum(result.found.sightings.sum() for result in after) == len(cars_in(before)) > len(cars_in(after))
    assert "counted more than once" in capsys.readouterr().err


def test_two_car_parks_that_look_alike_stay_apart(car_park, tmp_path, capsys):
    poses = [Pose(east, -36, 36) for east in (36, 42, 36, 42)]
    tags = [replace(pose, north=pose.north - 55 * (number > 1)) for number, pose in enumerate(poses)]
    assert cars_in(unique(survey(tmp_path, car_park, poses, tags))) == sorted([*range(24)] * 2)
    assert "disagree" not in capsys.readouterr().err


def test_what_cannot_be_merged_is_kept_and_reported(car_park, tmp_path, capsys):
    before = list(survey(tmp_path, np.zeros_like(car_park), LINES[:2]))
    assert cars_in(unique(iter(before))) == cars_in(before)
    assert "could not be aligned" in capsys.readouterr().err

    cv2.imwrite(tmp_path / "plain.png", scene(0))
    sources = [tmp_path / "plain.png", tmp_path / "0.jpg", write_video(tmp_path / "a.mp4", 2)]
    assert sum(map(len, stream(sources, tmp_path, format="csv", unique=True))) == 3
    said = capsys.readouterr().err
    assert "use --track" in said
    assert "1 images are no photos with a GPS position" in said
    assert {line.count(",") for line in (tmp_path / "predictions.csv").read_text().splitlines()} == {10}


def test_a_photo_that_is_gone_costs_no_other_its_result(car_park, tmp_path, capsys):
    before = list(survey(tmp_path, car_park, LINES[:3]))
    assert before[2].found.lonlat is not None
    before[2].found.path.unlink()
    assert len(list(unique(iter(before)))) == 3
    assert "2.jpg" in capsys.readouterr().err


def test_a_photo_is_compared_with_a_bounded_number_of_its_nearest(tmp_path):
    poses = [Pose(10 * (n % 12), 10 * (n // 12), size=(8, 6), home=(180, 0)) for n in range(120)] + [Pose(size=(8, 6))]
    paths = [write_photo(tmp_path / f"{n}.jpg", replace(pose, east=pose.east - 55)) for n, pose in enumerate(poses)]
    photos = [result.found for result in results_of((path, (8, 6), np.empty((0, 4)), [], []) for path in paths)]
    near = dict(overlaps.neighbours(photos))
    assert near.pop(120) == []
    assert {len(each) for each in near.values()} == {overlaps.MAX_NEIGHBOURS}
    assert set(near[65][:4]) == {53, 64, 66, 77}


@pytest.mark.parametrize(("option", "said"), [("unique", "28 m apart"), ("positions", "headings of 2 photos")])
def test_real_photos_that_are_turned_against_their_tags(option, said, real_data, capsys):
    first, second = stream(real_data / "dji/turned", imgsz=640, **{option: True})
    assert said in capsys.readouterr().err
    ties = align(*(find_features(each.path, each.size) for each in (first, second)))
    gaps = metres_from(first.locate(ties.source)) - metres_from(second.locate(ties.target))
    assert np.median(np.linalg.norm(gaps, axis=1)) < 2
