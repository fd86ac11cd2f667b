"""Box regression, compared with detectron2's."""

import pytest
import torch

from vda.detection.ops.boxes import BoxCoder


def test_box_coder_matches_detectron2_with_four_distinct_weights():
    box_regression = pytest.importorskip("detectron2.modeling.box_regression")
    weights = 10.0, 7.0, 5.0, 2.0
    box_coder = BoxCoder(weights)
    anchors, boxes = torch.tensor([[[10.0, 20, 50, 40]], [[3.0, 25, 70, 90]]])
    expected_deltas = box_regression.Box2BoxTransform(weights).get_deltas(anchors, boxes)
    torch.testing.assert_close(box_coder.encode(boxes, anchors), expected_deltas)
    torch.testing.assert_close(box_coder.decode(expected_deltas, anchors), boxes)
