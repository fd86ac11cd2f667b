"""The interface of a deep method, the batches that it receives, and common modules.

Where a paper alternates between updating two networks, such as an encoder and a discriminator,
both are updated in one step here: each network's loss is computed with the other one frozen.

The attribute names of submodules and buffers are state-dict keys in checkpoints, and the loss names
are stored in training logs. In particular, a domain discriminator is stored as `judge`.
"""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vda.classification.deep.network import Network
from vda.core.adversarial import Discriminator, scale_gradient

Losses = dict[str, Tensor]
HIDDEN_DIM = 256  # Of discriminators, generators and decoders; empirical.
CENTRE_UPDATE_RATE = 0.5  # The centre loss's alpha (Wen et al. 2016).


class NetworkOutputs(NamedTuple):
    """The result of a forward pass, in float32."""

    features: Tensor  # (N, D)
    logits: Tensor  # (N, K)


@dataclass
class Batch:
    """Images of one domain, and the network's outputs on them, computed on first access.

    A target batch is an instance of this class, so a method cannot read target labels.

    Attributes:
        network: The network that is being trained.
        images: (N, 3, H, W) values in [0, 1].
        strength: Multiplies the gradients that flow from `features` and `logits` into the network.
            Adaptation can thus ramp up while the method's layers receive their full gradient.
    """

    network: Network
    images: Tensor
    strength: float = 1.0

    @cached_property
    def outputs(self) -> NetworkOutputs:
        """The features and logits, without gradient scaling."""
        features = self.network.encoder(self.images).float()
        return NetworkOutputs(features, self.network.classifier(features).float())

    @cached_property
    def features(self) -> Tensor:
        """(N, D) features, whose gradient is multiplied by `strength`."""
        return scale_gradient(self.outputs.features, self.strength)

    @cached_property
    def logits(self) -> Tensor:
        """(N, K) logits, whose gradient is multiplied by `strength`."""
        return scale_gradient(self.outputs.logits, self.strength)

    @property
    def pseudo_labels(self) -> Tensor:
        """(N,) predicted class indices."""
        return self.outputs.logits.argmax(1)


@dataclass(kw_only=True)
class SourceBatch(Batch):
    """A batch with `labels`, which are (N,) class indices."""

    labels: Tensor

    def compute_cross_entropy(self) -> Tensor:
        """Return the mean classification loss. Its gradient is not multiplied by `strength`."""
        return F.cross_entropy(self.outputs.logits, self.labels)


class Method(nn.Module):
    """Computes named losses from a source batch and a target batch.

    A subclass implements `adaptation`. Its parameters are trained together with `network`'s.

    Attributes:
        strength: The gradient scale at the end of the ramp-up, before ADAPT.WEIGHT is applied.
        lr_multiplier: Scales the network's learning rate after burn-in. It must be small for a
            method without a supervised loss. The subclasses' values of both are empirical.
    """

    strength: ClassVar[float] = 1.0
    lr_multiplier: ClassVar[float] = 1.0

    def __init__(self, network: Network) -> None:
        super().__init__()

    def compute_source_losses(self, source: SourceBatch) -> Losses:
        """Return the scalar losses on `source` alone. They are the only ones during burn-in."""
        return {"class": source.compute_cross_entropy()}

    def end_burn_in(self, network: Network, ema_network: Network) -> None:
        """Handle the end of burn-in, given the trained `network` and its EMA, `ema_network`."""

    def forward(self, source: SourceBatch, target: Batch) -> Losses:
        """Return all scalar losses of a step after burn-in, on `source` and `target`."""
        return self.compute_source_losses(source) | self.adaptation(source, target)

    def adaptation(self, source: SourceBatch, target: Batch) -> Losses:
        """Return the method's scalar adaptation losses on `source` and `target`, by name."""
        raise NotImplementedError


class FrozenSourceEncoderMethod(Method):
    """A method that drops the supervised loss after burn-in.

    The classifier then stays fixed, and `anchor`, a frozen copy of the encoder, embeds the source.
    """

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.anchor = copy.deepcopy(network.encoder).requires_grad_(False)

    def end_burn_in(self, network: Network, ema_network: Network) -> None:
        # Start from the EMA: the last step's weights are noisy, and no label will correct them.
        network.load_state_dict(ema_network.state_dict())
        self.anchor.load_state_dict(network.encoder.state_dict())

    def forward(self, source: SourceBatch, target: Batch) -> Losses:
        return self.adaptation(source, target)

    def extract_frozen_features(self, source: SourceBatch) -> Tensor:
        """Return the frozen encoder's (N, D) features of `source`."""
        return self.anchor.eval()(source.images).float()


class ClassMeans(nn.Module):
    """Running per-class means of the source features, as in the centre loss (Wen et al. 2016)."""

    means: Tensor  # (K, D)

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.register_buffer("means", torch.zeros(network.class_count, network.feature_dim))

    def update(self, source: SourceBatch) -> None:
        """Move each class's mean towards the features of that class in `source`."""
        one_hot = F.one_hot(source.labels, len(self.means)).float()
        counts = one_hot.sum(0)[:, None]
        feature_sums = (one_hot.T @ source.outputs.features.detach()).float()
        offsets = feature_sums - counts * self.means
        self.means = self.means + CENTRE_UPDATE_RATE * offsets / (1 + counts)


def build_discriminator(network: Network, output_count: int = 1) -> Discriminator:
    """Build an MLP from `network`'s features to `output_count` logits, with two hidden layers."""
    return Discriminator(network.feature_dim, HIDDEN_DIM, 2, output_count)
