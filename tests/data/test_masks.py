"""Boxes from instance masks."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from vda.data import masks


@given(st.lists(st.integers(0, 3), min_size=24, max_size=24))
def test_regions_are_the_extents_of_their_pixels(values):
    mask = np.reshape(values, (4, 6))
    for id, x1, y1, x2, y2, pixel_count in masks.compute_regions(__file__, lambda _: mask).rows:
        y, x = np.nonzero(mask == id)
        assert (x1, y1, x2, y2, pixel_count) == (x.min(), y.min(), x.max() + 1, y.max() + 1, len(x))
