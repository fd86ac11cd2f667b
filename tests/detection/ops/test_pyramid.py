"""RoIAlign on a flattened feature pyramid, compared with torchvision's."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import roi_align

from vda.detection.ops.pyramid import FlatPyramid


@given(
    seed=st.integers(0, 1000),
    output_size=st.integers(1, 7),
    sampling_ratio=st.integers(0, 3),
    aligned=st.booleans(),
)
def test_roi_align_matches_torchvision_on_tiny_and_out_of_bounds_boxes(
    seed, output_size, sampling_ratio, aligned
):
    torch.manual_seed(seed)
    strides = 4, 8
    feature_maps = [
        torch.randn(2, 3, 48 // stride, 64 // stride, requires_grad=True) for stride in strides
    ]
    top_left = torch.rand(2, 6, 2) * 80 - 12
    boxes = torch.cat([top_left, top_left + torch.rand(2, 6, 2) ** 3 * 70], 2)
    levels = torch.randint(2, (2, 6))

    pyramid = FlatPyramid(feature_maps, strides)
    actual = pyramid.roi_align(boxes, levels, output_size, sampling_ratio, aligned)

    pooled_per_level = [
        roi_align(feature_map, list(boxes), output_size, 1 / stride, sampling_ratio, aligned)
        for feature_map, stride in zip(feature_maps, strides, strict=True)
    ]
    expected = torch.where(levels.view(-1, 1, 1, 1) == 0, *pooled_per_level)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    output_gradient = torch.randn_like(expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, feature_maps, output_gradient),
        torch.autograd.grad(expected, feature_maps, output_gradient),
        atol=1e-4,
        rtol=1e-4,
    )
