"""Resizing of a detector's input."""

from typing import get_args

import numpy as np
import pytest
import torch

from vda.data import resize as resize_module
from vda.data.batches import stack_on_device
from vda.data.resize import Resize, Rule

CPU = torch.device("cpu")


def test_large_downscale_matches_torchvision_bilinear_resize():
    image = np.random.default_rng(0).integers(256, size=(541, 700, 3), dtype=np.uint8)
    resized = Resize(min_size=60)(image, torch.device("cpu"))
    pixels = torch.from_numpy(image).permute(2, 0, 1)[None] / 255
    expected = torch.nn.functional.interpolate(pixels, resized.shape[1:], mode="bilinear")[0]
    torch.testing.assert_close(resized, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("rule", get_args(Rule))
@pytest.mark.parametrize("device_type", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_batched_device_resize_is_within_one_level_of_the_host(rule, device_type, monkeypatch):
    resize, generator = Resize(min_size=64, max_size=96, rule=rule), np.random.default_rng(0)
    # Two of one size, an upscale, an unchanged size, and a factor above the device's limit.
    sizes = (270, 480), (270, 480), (31, 47), (64, 96), (100, 4000)
    images = [generator.integers(256, size=(*size, 3), dtype=np.uint8)[::-1] for size in sizes]
    expected_images = [255 * resize(image, CPU) for image in images]
    batch_sizes, device = [], torch.device(device_type)

    def record_stack(tensors, device):
        batch_sizes.append(len(tensors))
        return stack_on_device(tensors, device)

    monkeypatch.setattr(resize_module, "RESIZING_DEVICE_TYPES", {device_type})
    monkeypatch.setattr(resize_module, "stack_on_device", record_stack)
    staged = [resize.stage_image(image, device) for image in images]
    actual_images = resize.resize_staged(staged, device)

    assert batch_sizes == [2, 1, 1, 1]
    assert staged[0].pixels.shape == (270, 480, 3) and staged[-1].pixels.shape[1] <= 96
    assert device_type == "cpu" or staged[0].pixels.is_pinned()
    for actual, expected in zip(actual_images, expected_images, strict=True):
        assert actual.device.type == device_type
        torch.testing.assert_close(actual.cpu().float(), expected, atol=1.001, rtol=0)
        assert abs((actual.cpu() - expected).mean()) < 0.25


@pytest.mark.cuda
def test_uploads_are_complete_and_not_overwritten_while_the_device_is_busy():
    device, matrix, sums = torch.device("cuda"), torch.rand(4096, 4096, device="cuda"), []
    for value in range(50):
        matrix @ matrix  # delays the reads of the upload
        tensors = [torch.full((2**20,), value, dtype=torch.uint8).pin_memory() for _ in range(4)]
        sums.append(stack_on_device(tensors, device).sum())
    assert [int(total) for total in sums] == [value * 2**22 for value in range(50)]
