"""Sampling of anchors and proposals."""

import torch

from vda.data.batches import Targets
from vda.detection.ops.matching import BalancedSampler, IoUMatcher


def test_sampler_draws_uniformly_and_limits_positive_fraction():
    image_count = 2000
    box = torch.tensor([0.0, 0, 10, 10])
    positives, negatives = box.expand(6, 4), box.expand(12, 4) + 50
    candidates = torch.cat([positives, negatives]).expand(image_count, -1, -1)
    targets = Targets(
        boxes=box.expand(image_count, 1, 4),
        labels=torch.zeros(image_count, 1).long(),
        weights=torch.ones(image_count, 1),
    )
    sampler = BalancedSampler(
        batch_size_per_image=8,
        positive_fraction=0.25,
        matcher=IoUMatcher(0.5, 0.5, allow_low_quality_matches=False),
    )

    samples = sampler(candidates, torch.ones(image_count, 18, dtype=torch.bool), targets)

    assert samples.valid_mask.all()
    assert (samples.positive.sum(1) == 2).all()
    frequencies = samples.indices.flatten().bincount() / image_count
    expected = torch.tensor([2 / 6] * 6 + [6 / 12] * 12)
    torch.testing.assert_close(frequencies, expected, atol=0.04, rtol=0)
