"""The training objective of a pose regressor, and the batches that it receives."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial import KDTree
from torch import Tensor, nn

from vda.classification.deep.methods.base import Losses, build_discriminator
from vda.classification.deep.methods.losses import compute_confusion_losses, compute_pairwise_mse
from vda.classification.deep.network import Network, convert_to_pixel_tensor
from vda.classification.deep.objective import PRETRAINED_LR_MULTIPLIER
from vda.core.adversarial import scale_gradient
from vda.data.batches import ImageBatch
from vda.data.samples import Samples
from vda.data.samples.poses import PoseDataset
from vda.engine.adaptation import AdaptationObjective
from vda.pose.config import TrainConfig

# An RMS distance, not tuned. Independent features, which are layer-normalized, are 1.41 apart.
CONTRASTIVE_MARGIN = 0.5
MIN_SQUARED_DISTANCE = 1e-12  # Keeps the gradient of the square root finite.


class PoseBatch(NamedTuple):
    """S source images, then L labelled target images, then the unlabelled target images.

    Attributes:
        images: (N, H, W, 3) bytes.
        poses: (S + L, P) standardized poses.
        partner_indices: (L,) index in the source dataset of each labelled target image's partner.
            For the method `pairwise`, the partners are the first L images.
    """

    images: Tensor
    poses: Tensor
    partner_indices: Tensor


@dataclass(frozen=True)
class PoseBatchLoader:
    """Maps the index of a forward pass to this process's `PoseBatch`, sampled with replacement.

    After burn-in, each of the two target datasets fills a quarter of the batch.

    Attributes:
        source: The source images, with standardized poses.
        labelled: The labelled target images, with standardized poses, if the method uses any.
        unlabelled: The unlabelled target images, if the method uses any.
        config: The run's config.
        batch_size: The number of images of one process in one forward pass; at least 4.
        rank: The rank of this process, which is part of the seed.
    """

    source: PoseDataset
    labelled: PoseDataset | None
    unlabelled: Samples | None
    config: TrainConfig
    batch_size: int
    rank: int

    @cached_property
    def partner_indices(self) -> np.ndarray:
        """For each labelled target image, the index of the source image with the nearest pose."""
        poses = self.labelled.poses if self.labelled else self.source.poses[:0]
        return KDTree(self.source.poses).query(poses)[1]

    def __call__(self, pass_index: int) -> PoseBatch:
        config, size = self.config, self.config.model.image_size
        rng = np.random.default_rng((config.seed, self.rank, pass_index))
        is_adapting = pass_index >= config.burn_in_steps * config.solver.accumulate
        images, poses, partners = [], [], self.partner_indices[:0]
        if is_adapting and self.labelled:
            indices = rng.integers(len(self.labelled.poses), size=self.batch_size // 4)
            images.append(self.labelled.samples.load_images(indices, size))
            poses.append(self.labelled.poses[indices])
            partners = self.partner_indices[indices]
        if is_adapting and self.unlabelled:
            indices = rng.integers(len(self.unlabelled), size=self.batch_size // 4)
            images.append(self.unlabelled.load_images(indices, size))
        source_count = self.batch_size - sum(map(len, images))
        indices = rng.integers(len(self.source.poses), size=source_count)
        if config.adapt.method == "pairwise":
            indices[: len(partners)] = partners
        return PoseBatch(
            torch.from_numpy(
                np.concatenate([self.source.samples.load_images(indices, size), *images])
            ),
            torch.from_numpy(np.concatenate([self.source.poses[indices], *poses])).float(),
            torch.from_numpy(partners),
        )


class PoseObjective(AdaptationObjective[Network]):
    """Pose regression with domain confusion and a contrastive loss on pairs (Tzeng et al. 2015).

    This follows the description in Csurka 2017, section 5, which names the three losses but gives
    no equations. They are the mean squared error, the confusion loss of the classification method
    `domain_confusion`, and the contrastive loss of Hadsell et al. 2006.

    Departures: the head reads a backbone's features, not spatial feature points. A labelled target
    image is paired with the source image of the nearest pose.

    Args:
        network: Its outputs are the standardized pose.
        config: The run's config.
    """

    def __init__(self, network: Network, config: TrainConfig) -> None:
        super().__init__(network, config.solver, config.burn_in_steps)
        self.network = network
        self.config = config
        self.discriminator = build_discriminator(network)

    def get_lr_multipliers(self, step: int) -> dict[nn.Module, float]:
        """Slow a pretrained backbone."""
        backbone, bottleneck, _ = self.network.encoder
        multiplier = PRETRAINED_LR_MULTIPLIER if self.config.model.is_pretrained else 1.0
        new_layers = bottleneck, self.network.classifier, self.discriminator
        return {backbone: multiplier} | dict.fromkeys(new_layers, 1.0)

    def forward(self, batch: PoseBatch, step: int) -> Losses:
        """Augment `batch` on the device, and return the named losses for `step`."""
        device, adapt = self.network.classifier.weight.device, self.config.adapt
        pixels, poses = convert_to_pixel_tensor(batch.images, device), batch.poses.to(device)
        sizes = pixels.new_full((len(pixels), 2), pixels.shape[2])
        features = self.network.encoder(self.config.input(ImageBatch(pixels, sizes)).pixels).float()
        predictions = self.network.classifier(features[: len(poses)]).float()
        pair_count = len(batch.partner_indices)
        source_count = len(poses) - pair_count

        losses = {"source_pose": F.mse_loss(predictions[:source_count], poses[:source_count])}
        if pair_count:
            losses["target_pose"] = F.mse_loss(predictions[source_count:], poses[source_count:])
        if adapt.uses_confusion and not self.is_burn_in(step):
            scaled = scale_gradient(features, adapt.confusion_weight)
            losses |= compute_confusion_losses(
                self.discriminator, scaled[:source_count], scaled[source_count:]
            )
        if adapt.method == "pairwise" and pair_count:
            partners = batch.partner_indices.to(device)
            losses["contrastive"] = adapt.contrastive_weight * compute_contrastive_loss(
                features[:pair_count],
                features[source_count : len(poses)],
                is_pair=partners[:, None] == partners,
            )
        return losses

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        """Update the EMA."""
        self.average.update(self.network, step)


def compute_contrastive_loss(
    source_features: Tensor, target_features: Tensor, is_pair: Tensor
) -> Tensor:
    """Return the mean of d^2 / 2 over pairs, plus that of max(0, margin - d)^2 / 2 over the rest.

    Args:
        source_features: (N, D) features.
        target_features: (M, D) features. d is their RMS distance to a row of `source_features`.
        is_pair: (N, M) mask of the combinations that show the same pose.
    """
    squared_distances = compute_pairwise_mse(source_features, target_features)
    hinges = (CONTRASTIVE_MARGIN - squared_distances.clamp(min=MIN_SQUARED_DISTANCE).sqrt()).relu()
    attraction = (squared_distances * is_pair).sum() / is_pair.sum()
    repulsion = (hinges.square() * ~is_pair).sum() / (~is_pair).sum().clamp(min=1)
    return (attraction + repulsion) / 2
