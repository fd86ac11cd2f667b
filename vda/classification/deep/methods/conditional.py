"""Adversarial methods with a joint discriminator: one output per (domain, class) pair."""

from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vda.classification.deep.methods.base import (
    Batch,
    Losses,
    Method,
    SourceBatch,
    build_discriminator,
)
from vda.classification.deep.methods.losses import GRADIENT_PENALTY_WEIGHT, compute_entropy
from vda.classification.deep.network import Network
from vda.core.adversarial import (
    call_with_frozen_parameters,
    compute_gradient_penalty,
    reverse_gradient,
)

# The loss weights and the radius are empirical.
ALIGNMENT_WEIGHT = 0.3
ENTROPY_WEIGHT = 0.1
VAT_WEIGHT = 0.01
DISCREPANCY_WEIGHT = 1.0
VAT_RADIUS = 0.015  # RMS over the pixels of a virtual adversarial perturbation.
# Without it, float16 flushes a confident image's gradient to 0. A power of two adds no rounding.
VAT_LOSS_SCALE = 1024


class ConditionalAlignment(Method):
    """Regularized conditional alignment (Cicek and Soatto 2019).

    A joint discriminator predicts domain and class, and the encoder is trained to make it predict
    the same class in the other domain. Entropy minimization and virtual adversarial training (VAT;
    Miyato et al. 2018) keep the decision boundaries away from the target samples.

    Departures:
    - VAT is applied to the target only, which saves two passes. Its gradient flows through both
      predictions, because otherwise the whole target drifts to one class.
    - The discriminator's log-odds of the domain have a gradient penalty.
    - The entropy of the mean prediction is subtracted (Liang et al. 2020), so that wrong initial
      pseudo-labels do not empty a class. This assumes roughly balanced classes.
    """

    discriminator_count: ClassVar[int] = 1

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.judges = nn.ModuleList(
            build_discriminator(network, 2 * network.class_count)
            for _ in range(self.discriminator_count)
        )

    def adaptation(self, source: SourceBatch, target: Batch) -> Losses:
        class_count = source.network.class_count
        features = torch.cat([source.features, target.features])
        # The first K outputs are the source's classes, and the last K are the target's.
        joint_labels = torch.cat([source.labels, class_count + target.pseudo_labels])
        swapped_labels = (joint_labels + class_count) % (2 * class_count)
        discriminator_losses = [
            F.cross_entropy(discriminator(features.detach()), joint_labels)
            for discriminator in self.judges
        ]
        alignment_losses = [
            F.cross_entropy(call_with_frozen_parameters(discriminator, features), swapped_labels)
            for discriminator in self.judges
        ]
        gradient_penalties = [
            compute_gradient_penalty(partial(_compute_target_log_odds, discriminator), features)
            for discriminator in self.judges
        ]
        marginal_logits = target.logits.log_softmax(1).logsumexp(0, keepdim=True)
        marginal_entropy = compute_entropy(marginal_logits)
        return {
            "discriminator": torch.stack(discriminator_losses).sum(),
            "steepness": GRADIENT_PENALTY_WEIGHT * torch.stack(gradient_penalties).sum(),
            "alignment": ALIGNMENT_WEIGHT * torch.stack(alignment_losses).sum(),
            "entropy": ENTROPY_WEIGHT * (compute_entropy(target.logits) - marginal_entropy),
            "smoothness": VAT_WEIGHT * compute_vat_loss(target),
        }


class DualDADA(ConditionalAlignment):
    """Dual adversarial domain adaptation (Du et al. 2020).

    `ConditionalAlignment` with two joint discriminators. They maximize the L1 distance between
    their predictions, and the encoder minimizes it.
    """

    discriminator_count = 2

    def adaptation(self, source: SourceBatch, target: Batch) -> Losses:
        features = reverse_gradient(torch.cat([source.features, target.features]))
        probabilities = [discriminator(features).softmax(1) for discriminator in self.judges]
        losses = super().adaptation(source, target)
        discrepancy = F.l1_loss(probabilities[0], probabilities[1])
        return losses | {"agreement": -DISCREPANCY_WEIGHT * discrepancy}


def _compute_target_log_odds(discriminator: nn.Module, features: Tensor) -> Tensor:
    source_logits, target_logits = discriminator(features).chunk(2, 1)
    return target_logits.logsumexp(1) - source_logits.logsumexp(1)


def compute_vat_loss(batch: Batch) -> Tensor:
    """Return the mean KL divergence of `batch`'s predictions under an adversarial perturbation.

    The perturbation has an RMS of VAT_RADIUS, and its direction comes from one power iteration.
    """
    clean_log_probabilities = batch.logits.log_softmax(1)

    def compute_divergence(direction: Tensor, radius: float, strength: float) -> Tensor:
        unit_direction = F.normalize(direction.flatten(1), dim=1, eps=1e-30).view_as(direction)
        l2_radius = radius * direction[0].numel() ** 0.5
        perturbed = Batch(batch.network, batch.images + l2_radius * unit_direction, strength)
        return F.kl_div(
            perturbed.logits.log_softmax(1),
            clean_log_probabilities,
            reduction="batchmean",
            log_target=True,
        )

    random_direction = torch.randn_like(batch.images).requires_grad_()
    # The usual infinitesimal step would vanish in reduced precision.
    probe_loss = VAT_LOSS_SCALE * compute_divergence(random_direction, VAT_RADIUS / 2, strength=1)
    [adversarial_direction] = torch.autograd.grad(probe_loss, random_direction, retain_graph=True)
    return compute_divergence(adversarial_direction, VAT_RADIUS, batch.strength)
