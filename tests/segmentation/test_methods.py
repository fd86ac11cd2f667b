"""Losses, methods and crop sampling, against direct implementations."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from vda.data.resize import Resize
from vda.data.segmentation.dataset import read_mask_dataset
from vda.data.segmentation.validation import check_mask_dataset
from vda.segmentation.config import InputOptions
from vda.segmentation.losses import compute_segmentation_loss
from vda.segmentation.methods.adversarial import AdversarialOptions, extract_windows
from vda.segmentation.methods.base import AdaptationBatch, Inputs
from vda.segmentation.methods.refinement import refine_probabilities
from vda.segmentation.methods.self_training import (
    MaskedConsistencyOptions,
    SelfTrainingOptions,
    sample_class_mask,
)
from vda.segmentation.training.sampling import (
    CropSampler,
    SamplerMixture,
    compute_class_probabilities,
    fill_holes,
)


def test_loss_equals_that_of_upsampled_logits():
    logits = torch.randn(2, 3, 4, 5, requires_grad=True)
    labels = torch.randint(4, (2, 16, 20))
    labels[labels == 3] = 255
    class_weights, pixel_weights = torch.rand(3), torch.rand(2, 16, 20)
    upsampled = F.interpolate(logits, scale_factor=4)
    losses = F.cross_entropy(upsampled, labels, class_weights, ignore_index=255, reduction="none")
    expected = (losses * pixel_weights).mean()
    for index in range(3):
        probabilities, is_class = upsampled.softmax(1)[:, index], labels == index
        intersection = (pixel_weights * probabilities)[is_class].sum()
        union = (pixel_weights * probabilities.where(~is_class, 1))[labels < 3].sum()
        expected = expected + 0.5 * (1 - intersection / union) / 3
    actual = compute_segmentation_loss(logits, labels.byte(), class_weights, 0.5, pixel_weights)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (actual, expected)))


def test_loss_without_labels_is_zero():
    labels = torch.full((1, 8, 8), 255, dtype=torch.uint8)
    assert compute_segmentation_loss(torch.randn(1, 2, 2, 2), labels, torch.ones(2), 1) == 0


def test_class_mask_has_half_of_the_classes():
    labels = torch.tensor([0, 3, 3, 7, 255], dtype=torch.uint8).expand(50, 1, 5)
    selections = {tuple(labels[0, 0, mask[0]].tolist()) for mask in sample_class_mask(labels)}
    assert selections == {(0, 3, 3), (0, 7), (3, 3, 7)}


def build_batch():
    """White source images of two classes, and dark target images that a teacher labels 2."""
    source_labels = (torch.arange(8) // 4).expand(2, 8, 8).byte()
    teacher_logits = torch.zeros(2, 3, 8, 8)
    teacher_logits[:, 2] = 1
    teacher_logits[:, 2, :2] = 20  # a quarter of the pixels are confident
    return AdaptationBatch(
        Inputs(torch.ones(2, 3, 8, 8), [torch.ones(2, 1, 2, 2)]),
        source_labels,
        Inputs(torch.rand(2, 3, 8, 8) / 2, [torch.zeros(2, 1, 2, 2)]),
        None,
        torch.zeros(2, 8, 8, dtype=torch.bool),
        lambda *_: teacher_logits,
        torch.full([3], 1 / 3),
    )


def test_self_training_mixes_pixels_features_labels_and_weights_alike():
    batch, logits = build_batch(), torch.randn(2, 3, 8, 8)
    inputs, compute_losses = SelfTrainingOptions().build(3)(batch)
    is_source = inputs.pixels[:, 0] > 0.9
    assert is_source.float().mean() == 0.5
    assert torch.equal(inputs.features[0][:, 0] == 1, is_source[:, ::4, ::4])
    labels = torch.where(is_source, batch.source_labels.long(), 2)
    losses = F.cross_entropy(logits, labels, reduction="none") * torch.where(is_source, 1, 0.25)
    torch.testing.assert_close(compute_losses(logits, None)["segmentation"], losses.mean())


def test_masked_consistency_scores_all_pixels_against_the_labeller():
    batch, logits = build_batch(), torch.randn(2, 3, 8, 8)
    batch.labeller_labels = torch.randint(3, (2, 8, 8)).byte()
    inputs, compute_losses = MaskedConsistencyOptions(block_size=1, ratio=0.7).build(3)(batch)
    assert (inputs.pixels != batch.target.pixels).float().mean() == pytest.approx(0.7, abs=0.12)
    expected = F.cross_entropy(logits, batch.labeller_labels.long())
    torch.testing.assert_close(compute_losses(logits, None)["segmentation"], expected)


def test_adversarial_losses_train_only_their_own_player():
    method = AdversarialOptions(strength=0.1).build(3)
    source, target = (torch.randn(2, 3, 8, 8, requires_grad=True) for _ in range(2))
    losses = method.compute_losses(target, source)
    source_scores, target_scores = (
        method.discriminator(extract_windows(x)) for x in (source, target)
    )

    def compute_loss(scores, label):
        return F.binary_cross_entropy_with_logits(scores, torch.full_like(scores, label))

    expected = (compute_loss(source_scores, 0) + compute_loss(target_scores, 1)) / 2
    torch.testing.assert_close(losses["discriminator"], expected)
    torch.testing.assert_close(losses["alignment"], 0.1 * compute_loss(target_scores, 0))
    tensors = source, target, next(method.parameters())
    for name, expected in (
        ("discriminator", [False, False, True]),
        ("alignment", [False, True, False]),
    ):
        gradients = torch.autograd.grad(losses[name], tensors, allow_unused=True)
        assert [gradient is not None for gradient in gradients] == expected


def test_refinement_moves_a_boundary_to_the_colour_edge():
    columns = torch.arange(40).expand(20, 40)
    pixels, labels = (columns >= 20).float().expand(3, -1, -1), (columns >= 22).long()
    refined = refine_probabilities(F.one_hot(labels).permute(2, 0, 1).float(), pixels, 5)
    assert torch.equal(refined.argmax(0), (columns >= 20).long())


def build_sampler(root, seed=0, **options):
    checked = check_mask_dataset(read_mask_dataset(root))
    files = [item.image for item in checked.dataset.items]
    resize = Resize(min_size=56, rule="detectron2")
    return CropSampler(files, *checked, InputOptions(**options), resize, 42, (seed,))


def test_crop_labels_follow_the_image_and_are_not_interpolated(shapes):
    sampler = build_sampler(shapes / "source", zoom=(0.4, 3), rare_class_temperature=0.01)
    images, labels = SamplerMixture([sampler], [1]).load_batch(0, 20)
    assert set(labels.unique().tolist()) == {0, 1, 2, 255}
    assert (labels == 2).flatten(1).any(1).all()  # the rarest class
    assert ((images[..., 0] > 155) == (labels == 2)).float().mean() > 0.99


def test_views_are_the_same_for_every_seed_in_another_order(shapes):
    samplers = [build_sampler(shapes / "source", seed, views=6) for seed in (0, 1)]
    first, second = ([s.sample(i)[0].numpy().tobytes() for i in range(6)] for s in samplers)
    assert first != second and sorted(first) == sorted(second) and len(set(first)) == 6


def test_rare_class_probabilities_follow_daformer():
    expected = np.exp(np.array([0.1, 0.9]) / 0.5)
    actual = compute_class_probabilities(np.array([90, 0, 10]), 0.5)
    np.testing.assert_allclose(actual, np.insert(expected / expected.sum(), 1, 0))


def test_hole_filling_covers_only_the_listed_classes():
    labels = np.uint8([[1, 0, 1, 2, 1, 0, 0, 0, 0]])
    options = InputOptions(fill_holes={"tree": ["sky"]}, hole_size=3)
    filled = fill_holes(labels, ["sky", "tree", "pole"], options)
    assert filled.tolist() == [[1, 1, 1, 2, 1, 0, 0, 0, 0]]


def test_default_hole_filling_skips_absent_classes():
    labels = np.uint8([[1, 0, 1, 255, 1, 2, 1]])
    filled = fill_holes(labels, ["sky", "Vegetation", "pole"], InputOptions())
    assert filled.tolist() == [[1, 1, 1, 255, 1, 2, 1]]
    assert (fill_holes(labels, ["sky", "car", "pole"], InputOptions()) == labels).all()
