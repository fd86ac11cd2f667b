"""`IgnoredRegions`, checked against a pixel mask."""

import pickle

import numpy as np
import pytest
from matplotlib.path import Path as PolygonPath

from vda.data.regions import IgnoredRegions, parse_regions
from vda.errors import UserError

SIZE = 400, 300
RECTANGLE = (10, 20), (110, 20), (110, 70), (10, 70)
CONCAVE = (0, 100), (150, 120), (200, 280), (260, 110), (420, 90), (380, 300), (20, 300)


def rasterize_polygons(polygons):
    centres = np.mgrid[: SIZE[1], : SIZE[0]][::-1].reshape(2, -1).T + 0.5
    masks = [PolygonPath(polygon).contains_points(centres) for polygon in polygons]
    return np.any(masks, 0).reshape(SIZE[::-1])


def test_contains_matches_pixel_mask_at_any_resolution():
    polygons = [RECTANGLE, CONCAVE, ((60, 40), (160, 40), (160, 130), (60, 130))]
    regions, mask = IgnoredRegions(polygons, SIZE), rasterize_polygons(polygons)
    generator = np.random.default_rng(0)
    corners = generator.integers(0, (340, 240), (1000, 2))
    boxes = np.hstack([corners, corners + generator.integers(10, 60, (1000, 2))])
    fractions = np.array([mask[y1:y2, x1:x2].mean() for x1, y1, x2, y2 in boxes])
    is_clear = abs(fractions - 0.5) > 0.02
    assert 0.2 < (fractions > 0.5).mean() < 0.8
    for scale in (1, 1), (3, 2):
        result = regions.contains(boxes * (scale * 2), np.multiply(SIZE, scale).tolist())
        assert (result == (fractions > 0.5))[is_clear].all()


def test_exactly_half_is_not_ignored():
    boxes = np.array([[100, 30, 120, 40], [99.9, 30, 119.9, 40], [50, 50, 50, 50]])
    assert IgnoredRegions([RECTANGLE], SIZE).contains(boxes, SIZE).tolist() == [False, True, False]


def test_boxes_cover_regions_closely():
    assert IgnoredRegions([RECTANGLE], SIZE).get_boxes((800, 600)).tolist() == [[20, 40, 220, 140]]
    mask, covered = rasterize_polygons([CONCAVE]), np.zeros(SIZE[::-1], bool)
    for x1, y1, x2, y2 in IgnoredRegions([CONCAVE], SIZE).get_boxes(SIZE).round().astype(int):
        covered[y1:y2, x1:x2] = True
    assert covered[mask].mean() > 0.995
    assert covered.sum() < 1.2 * mask.sum()


def test_value_semantics_and_fractions():
    regions = IgnoredRegions(parse_regions([[0, 0, 200, 300]]), SIZE)
    regions.contains(np.ones((1, 4)), SIZE)
    fractional = IgnoredRegions(parse_regions([[0, 0, 0.5, 1]]), (64, 48))
    assert {regions, fractional, pickle.loads(pickle.dumps(regions))} == {regions}
    empty = IgnoredRegions((), SIZE)
    assert regions and not empty
    assert empty.get_boxes(SIZE).shape == (0, 4)
    assert empty.contains(np.ones((2, 4)), SIZE).tolist() == [False, False]


@pytest.mark.parametrize(
    "value",
    [
        [10, 20, 110, 70],
        ["10 20 110 70"],
        "10,20,110,70",
        [[[10, 20], [110, 70]]],
        [[10, 20], [110, 20], [110, 70], [10, 70]],
        [[10, 20, 110, 20, 110, 70, 10, 70]],
        [{"x": 10, "y": 20, "width": 100, "height": 50}],
        {"x1": 10, "y1": 20, "x2": 110, "y2": 70},
        [{"polygon": [[10, 20], [110, 20], [110, 70], [10, 70]]}],
    ],
)
def test_spellings_of_a_region(value):
    assert parse_regions(value) == (RECTANGLE,)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([[1, 2, 3]], "expected a list of rectangles"),
        ([["a", 2, 3, 4]], "expected a list of rectangles"),
        ([{"x": 1, "z": 2}], "expected a list of rectangles"),
        ([[100, 100, 50, 50]], "x1 < x2"),
        ([[0, 0, "nan", 1]], "must be a number"),
        ([[[0, 0], [1, 1], [2, 2]]], "has no area"),
        ([[0, 0, 1, 1]] * 251, "limit of 1,000 vertices"),
    ],
)
def test_invalid_region_is_refused(value, message):
    with pytest.raises(UserError, match=message):
        parse_regions(value)
