"""The feature-alignment methods, compared with reference implementations of their equations."""

import torch

from tests.detection.methods.fake_batches import (
    FAKE_DETECTOR,
    assert_adversarial_gradients,
    get_valid_cells,
    make_fake_batch,
)
from tests.helpers.support import toy_config
from vda.core.discrepancy import compute_coral_loss
from vda.data.sampling import ImageSampler
from vda.detection.methods.base import random_cells
from vda.detection.methods.da_faster import DAFasterOptions
from vda.detection.methods.discrepancy import DiscrepancyOptions
from vda.detection.methods.strong_weak import StrongWeakOptions
from vda.detection.train import train


def compute_cross_entropy(probabilities, domain):
    return -(domain * probabilities.log() + (1 - domain) * (1 - probabilities).log()).mean()


def standardize_jointly(vectors_by_domain):
    """Standardize lists of each image's (K, C) vectors, with equal weight for every image."""
    images = [vectors for domain in vectors_by_domain for vectors in domain]
    mean = torch.stack([vectors.mean(0) for vectors in images]).mean(0)
    variance = torch.stack([(vectors - mean).square().mean() for vectors in images]).mean()
    return [[(vectors - mean) / variance.sqrt() for vectors in row] for row in vectors_by_domain]


def test_da_faster_losses_and_gradients_match_reference():
    method = DAFasterOptions().build(FAKE_DETECTOR)
    batches = make_fake_batch(), make_fake_batch()
    objects = standardize_jointly([list(batch.object_features) for batch in batches])
    cells_by_level = [
        standardize_jointly(
            [[get_valid_cells(batch, level, index) for index in range(2)] for batch in batches]
        )
        for level in range(2)
    ]
    image_losses, instance_losses, consistency_losses = [], [], []
    for domain in range(2):
        for image_index, object_features in enumerate(objects[domain]):
            object_probabilities = method.instance_discriminator(object_features).sigmoid()
            instance_losses.append(compute_cross_entropy(object_probabilities, domain))
            for level, discriminator in enumerate(method.image_discriminators):
                probabilities = discriminator(cells_by_level[level][domain][image_index]).sigmoid()
                image_losses.append(compute_cross_entropy(probabilities, domain))
                consistency_losses.append(
                    (probabilities.mean() - object_probabilities).abs().mean()
                )
    adversarial_losses = {
        "image": torch.stack(image_losses).mean(),
        "instance": torch.stack(instance_losses).mean(),
    }
    cooperative_losses = {"consistency": torch.stack(consistency_losses).mean()}
    assert_adversarial_gradients(method, batches, adversarial_losses, cooperative_losses)


def test_da_faster_positions_target_crops_on_detections(
    trained_run, toy_data, tmp_path, monkeypatch
):
    target_boxes, sample = [], ImageSampler.sample

    def record_sample(sampler, index):
        image, boxes, labels = sample(sampler, index)
        if sampler.seed[1] == 1:
            target_boxes.append(boxes[labels >= 0])
        return image, boxes, labels

    monkeypatch.setattr(ImageSampler, "sample", record_sample)
    settings = {
        "MODEL.WEIGHTS": trained_run,
        "INPUT.CROP": "[64, 64]",
        "INPUT.CROP_ON_OBJECT": 1,
        "ADAPT": "{BURN_IN: 0, DA_FASTER: {}}",
        "DATASETS.UNLABELED": toy_data / "clear/val/images",
    }
    train(toy_config(toy_data, tmp_path, settings))
    assert sum(len(boxes) > 0 for boxes in target_boxes) > len(target_boxes) / 2


def test_strong_weak_losses_and_gradients_match_reference():
    method = StrongWeakOptions(gamma=2).build(FAKE_DETECTOR)
    batches = make_fake_batch(), make_fake_batch()
    local_losses, global_losses = [], []
    for domain, batch in enumerate(batches):
        for image_index in range(2):
            cell_logits = method.local_discriminator(get_valid_cells(batch, 0, image_index))
            local_losses.append(((cell_logits.sigmoid() - domain) ** 2).mean())
            scene_features = method.scene_encoder(get_valid_cells(batch, 1, image_index)).mean(0)
            target_probability = method.global_discriminator(scene_features).sigmoid()
            true_probability = target_probability if domain else 1 - target_probability
            global_losses.append(-((1 - true_probability) ** 2) * true_probability.log())
    losses = {
        "local": torch.stack(local_losses).mean(),
        "global": torch.stack(global_losses).mean(),
    }
    assert_adversarial_gradients(method, batches, losses, {})


def test_discrepancy_normalizes_features_by_joint_standard_deviation():
    source, target = make_fake_batch(), make_fake_batch()
    losses = DiscrepancyOptions(distance="coral").build(FAKE_DETECTOR)(source, target, None)
    vectors = [batch.object_features.flatten(0, 1) for batch in (source, target)]
    variance = torch.cat(vectors).var(0).mean()
    torch.testing.assert_close(losses["instance"], compute_coral_loss(*vectors) / variance**2)


def test_random_cells_cover_image_and_exclude_padding():
    batch = make_fake_batch()
    for image_index, sampled_cells in enumerate(random_cells(batch.features, 0, 500).detach()):
        valid_cells = get_valid_cells(batch, 0, image_index).detach()
        assert torch.equal(sampled_cells.unique(dim=0), valid_cells.unique(dim=0))
