import numpy as np
import pytest

from fastuav import draw
from fastuav.draw import class_colour, draw_boxes, render_text


def blank(height=400, width=600):
    return np.full((height, width, 3), 90, np.uint8)


def test_a_box_is_drawn_around_its_object_on_a_copy():
    image = blank()
    drawn = draw_boxes(image, [[300, 200, 302, 203]], [1], ["a", "b"], scores=[0.5])
    assert (image == 90).all() and (drawn[200:203, 300:302] == 90).all()
    assert tuple(drawn[201, 299]) == tuple(drawn[203, 301]) == class_colour(1)
    assert (drawn[185:199, 299:330] != 90).any()  # the caption


def test_a_crowd_gets_a_legend_and_no_captions():
    corners = np.stack(np.meshgrid(np.arange(25) * 20 + 50, np.arange(20) * 15 + 90), -1).reshape(-1, 2)
    drawn = draw_boxes(blank(), np.hstack([corners, corners + 4]), np.zeros(500, int), ["car"], np.ones(500))
    changed = (drawn != 90).any(axis=2)
    assert changed[80:].sum() == 500 * 20 and changed[:80].any()


def test_ignored_regions_are_shaded():
    assert tuple(draw_boxes(blank() * 2, [], [], [], ignored_xyxy=[[200, 200, 300, 300]])[250, 250]) == (130,) * 3


def test_odd_boxes_and_tiny_images_are_drawn():
    rng = np.random.default_rng(0)
    for height, width in [(1, 1), (5, 300), (300, 5), (400, 400)]:
        boxes = rng.choice([-1e30, -5, 0, 3.5, 90, 1e30, np.nan], (30, 4))
        drawn = draw_boxes(blank(height, width), boxes, np.arange(30), ["two\nlines" * 9] * 30, rng.random(30), boxes)
        assert drawn.shape == (height, width, 3) and (drawn != 90).any()
    assert len({class_colour(index) for index in range(80)}) == 80


@pytest.mark.parametrize("pair", ["éñ", "жя", "사람", "汽车"])
def test_other_scripts_get_their_own_glyphs(pair):
    if not any(draw._coverage(file, pair) == 2 for file in draw._installed_fonts()):
        pytest.skip("no installed font has these characters")
    first, second = (render_text(character, 16, (255, 255, 255), (0, 0, 0)) for character in pair)
    assert not np.array_equal(first, second)


def test_a_legend_avoids_boxes_except_in_a_video():
    for steady in False, True:
        drawn = draw_boxes(blank(), [[0, 0, 100, 100]] * 50, [0] * 50, ["car"], steady=steady)
        assert ((drawn[5:12, 5:40] != 90).any(), (drawn[:12, -40:] != 90).any()) == (steady, not steady)


@pytest.mark.parametrize("height", [120, 1500])
def test_text_does_not_bury_a_mosaic(height):
    rows, columns = (draw_boxes(blank(height, 8000), [[4000, 80, 4020, 100]], [0], ["car"], [0.5]) != 90)[
        ..., 0
    ].nonzero()
    legend = columns < 1000
    assert 10 < np.ptp(rows[legend]) < min(height / 5, 70) and 40 < np.ptp(columns[~legend]) < 100
