"""Adversarial methods with a binary domain discriminator."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vda.classification.deep.methods.base import (
    HIDDEN_DIM,
    Batch,
    FrozenSourceEncoderMethod,
    Losses,
    Method,
    SourceBatch,
    build_discriminator,
)
from vda.classification.deep.methods.losses import (
    compute_discriminator_loss,
    compute_gan_losses,
    compute_lsgan_losses,
)
from vda.classification.deep.network import Network
from vda.core.adversarial import Discriminator, reverse_gradient

NOISE_DIM = 32  # Of the input to DIFA's generator; empirical.


class DANN(Method):
    """Domain-adversarial neural network (Ganin et al. 2016).

    Trains a domain discriminator behind a gradient reversal layer.
    """

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.judge = build_discriminator(network)

    def adaptation(self, source: SourceBatch, target: Batch) -> Losses:
        source_features = reverse_gradient(source.features)
        target_features = reverse_gradient(target.features)
        return {"domain": compute_discriminator_loss(self.judge, source_features, target_features)}


class ADDA(FrozenSourceEncoderMethod):
    """Adversarial discriminative domain adaptation (Tzeng et al. 2017).

    Trains the target encoder with a GAN loss to match the features of the frozen source encoder.
    """

    lr_multiplier = 0.03

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.judge = build_discriminator(network)

    def adaptation(self, source: SourceBatch, target: Batch) -> Losses:
        return compute_gan_losses(self.judge, self.extract_frozen_features(source), target.features)


class DIFA(FrozenSourceEncoderMethod):
    """Domain invariance with feature augmentation (Volpi et al. 2018).

    A class-conditional GAN learns to generate source features. A second GAN trains one encoder for
    both domains to match the generated features. Both are least-squares GANs.

    Departures: the conditional GAN trains throughout, not in a separate stage, and both
    discriminators have a gradient penalty. The survey's equations 70 and 71 omit the losses of the
    generator and the encoder.
    """

    lr_multiplier = 0.01

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.class_count = network.class_count
        self.generator = nn.Sequential(
            nn.Linear(NOISE_DIM + self.class_count, HIDDEN_DIM),
            nn.ReLU(),
            nn.Linear(HIDDEN_DIM, network.feature_dim),
            nn.LayerNorm(network.feature_dim, elementwise_affine=False),
        )
        conditional_dim = network.feature_dim + self.class_count
        self.conditional_judge = Discriminator(conditional_dim, HIDDEN_DIM, 2)
        self.judge = build_discriminator(network)

    def compute_source_losses(self, source: SourceBatch) -> Losses:
        losses = super().compute_source_losses(source)
        gan_losses, _ = self._run_conditional_gan(source.features, source.labels)
        return losses | gan_losses

    def adaptation(self, source: SourceBatch, target: Batch) -> Losses:
        frozen_features = self.extract_frozen_features(source)
        gan_losses, generated = self._run_conditional_gan(frozen_features, source.labels)
        encoded = torch.cat([source.features, target.features])
        return gan_losses | compute_lsgan_losses(self.judge, real=generated.detach(), fake=encoded)

    def _run_conditional_gan(self, features: Tensor, labels: Tensor) -> tuple[Losses, Tensor]:
        """Return the GAN's losses on `features` (N, D), and (N, D) generated ones for `labels`."""
        # Without the scale, the noise would dominate the one-hot condition.
        condition = F.one_hot(labels, self.class_count) * self.class_count**0.5
        noise = torch.rand(len(labels), NOISE_DIM, device=labels.device) * 2 - 1
        generated = self.generator(torch.cat([noise, condition], 1)).float()
        real = torch.cat([features.detach(), condition], 1)
        fake = torch.cat([generated, condition], 1)
        losses = compute_lsgan_losses(self.conditional_judge, real, fake)
        return {f"gan_{name}": loss for name, loss in losses.items()}, generated
