"""Axis-aligned extents of rotated boxes."""

import math

import numpy as np

from vda.data.formats.geometry import compute_rotated_extent


def test_rotated_extent_encloses_the_box():
    extents = compute_rotated_extent([[0, 0, 4, 2]] * 3, [0, -90, 30])
    half_width, half_height = (4 * math.cos(math.pi / 6) + 1) / 2, 1 + math.cos(math.pi / 6)
    oblique = [2 - half_width, 1 - half_height, 2 + half_width, 1 + half_height]
    np.testing.assert_allclose(extents, [[0, 0, 4, 2], [1, -1, 3, 3], oblique], atol=1e-12)
