"""Validation in DatasetBuilder."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vda.data.dataset import DatasetBuilder
from vda.errors import UserError


@given(st.lists(st.tuples(*[st.floats(width=32)] * 4), max_size=8))
def test_arbitrary_coordinates_give_valid_boxes_inside_the_image(boxes):
    builder = DatasetBuilder("labels")
    image = builder.add_image("image", (40, 30))
    for box in [*boxes, (1, 2, 3, 4)]:
        builder.add_box(image, "car", box)
    x1, y1, x2, y2 = builder.build().boxes.T
    assert len(x1) > 0
    assert ((x1 >= 0) & (x1 < x2) & (x2 <= 40)).all()
    assert ((y1 >= 0) & (y1 < y2) & (y2 <= 30)).all()


def test_non_utf8_file_name_is_rejected():
    builder = DatasetBuilder("images")
    builder.add_image("caf\udce9.jpg", (8, 8))
    with pytest.raises(UserError, match=r"caf.*jpg.* not UTF-8"):
        builder.build()
