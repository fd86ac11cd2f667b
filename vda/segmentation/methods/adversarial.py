"""Adversarial alignment in the output space (AdaptSegNet, Tsai et al. 2018)."""

import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from vda.core.adversarial import Discriminator, call_with_frozen_parameters, compute_domain_loss
from vda.segmentation.methods.base import (
    AdaptationBatch,
    Inputs,
    LossFunction,
    Method,
    MethodOptions,
)

# The discriminator sees windows of WINDOW_SIZE cells on a side, of a grid of GRID_SIZE. Empirical.
GRID_SIZE = 32
WINDOW_SIZE = 8
HIDDEN_LAYER_COUNT = 2


class AdversarialOptions(MethodOptions):
    """ADAPT.ADVERSARIAL.

    Attributes:
        strength: The weight of the model's loss, relative to the discriminator's.
        hidden_size: The width of the discriminator.
    """

    strength: PositiveFloat = 0.01
    hidden_size: PositiveInt = 128

    def build(self, class_count: int) -> Method:
        return OutputAlignment(self, class_count)


class OutputAlignment(Method):
    """A discriminator tells the domains' softmax outputs apart, and the model confuses it.

    Only the target's outputs receive a gradient. Unlike the paper's convolutional discriminator,
    this one is an MLP on overlapping windows, and shares the model's optimizer.
    """

    def __init__(self, options: AdversarialOptions, class_count: int) -> None:
        super().__init__()
        self.options = options
        input_size = class_count * WINDOW_SIZE**2
        self.discriminator = Discriminator(input_size, options.hidden_size, HIDDEN_LAYER_COUNT)

    def forward(self, batch: AdaptationBatch) -> tuple[Inputs, LossFunction]:
        return batch.target, self.compute_losses

    def compute_losses(self, target_logits: Tensor, source_logits: Tensor) -> dict[str, Tensor]:
        """Return the losses of the discriminator and of the model, for (N, C, h, w) logits."""
        source, target = extract_windows(source_logits.detach()), extract_windows(target_logits)
        source_scores, target_scores = (
            self.discriminator(source),
            self.discriminator(target.detach()),
        )
        accuracies = (source_scores < 0).float().mean(), (target_scores > 0).float().mean()
        self.statistics = {"domain_accuracy": (accuracies[0] + accuracies[1]) / 2}
        source_loss = compute_domain_loss(source_scores, is_target=False).mean()
        target_loss = compute_domain_loss(target_scores, is_target=True).mean()
        frozen_scores = call_with_frozen_parameters(self.discriminator, target)
        confusion_loss = compute_domain_loss(frozen_scores, is_target=False).mean()
        return {
            "discriminator": (source_loss + target_loss) / 2,
            "alignment": self.options.strength * confusion_loss,
        }


def extract_windows(logits: Tensor) -> Tensor:
    """Return the (N, windows, C * WINDOW_SIZE ** 2) probabilities of (N, C, h, w) `logits`."""
    probabilities = F.adaptive_avg_pool2d(logits.float().softmax(1), GRID_SIZE)
    return F.unfold(probabilities, WINDOW_SIZE, stride=WINDOW_SIZE // 2).mT
