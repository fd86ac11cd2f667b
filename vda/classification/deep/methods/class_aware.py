"""Adversarial methods whose domain discriminator is conditioned on the class."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vda.classification.deep.methods.base import (
    HIDDEN_DIM,
    Batch,
    Losses,
    Method,
    SourceBatch,
    build_discriminator,
)
from vda.classification.deep.methods.losses import compute_entropy
from vda.classification.deep.network import Network
from vda.core.adversarial import (
    Discriminator,
    call_with_frozen_parameters,
    compute_domain_loss,
    reverse_gradient,
    scale_gradient,
)

RELATION_WEIGHT = 0.01  # Of RADA's class-relation loss; empirical.
CORRELATION_RIDGE = 0.1  # Keeps RADA's correlation matrices invertible; empirical.
PROBABILITY_EPSILON = 1e-6  # Keeps log(p) and log(1 - p) finite.


class MADA(Method):
    """Multi-adversarial domain adaptation (Pei et al. 2018).

    Has one discriminator per class, whose input is the features times that class's probability.
    """

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.judges = nn.ModuleList(
            Discriminator(network.feature_dim, HIDDEN_DIM // 4, 1)
            for _ in range(network.class_count)
        )
        # Remove the input normalization, which would cancel the probability weighting.
        for discriminator in self.judges:
            discriminator.get_submodule("layers").set_submodule("0", nn.Identity())

    def adaptation(self, source: SourceBatch, target: Batch) -> Losses:
        domain_losses = []
        for batch, is_target in (source, False), (target, True):
            features = reverse_gradient(batch.features)
            probabilities = batch.logits.detach().softmax(1)
            logits = [
                discriminator(features * probabilities[:, [class_index]])
                for class_index, discriminator in enumerate(self.judges)
            ]
            domain_losses.append(compute_domain_loss(torch.stack(logits), is_target).sum(0).mean())
        return {"domain": torch.stack(domain_losses).mean()}


class IDDA(Method):
    """Informative discriminator for domain adaptation (Kurmi and Namboodiri 2019).

    Behind gradient reversal, a discriminator with K + 1 outputs assigns a source sample to its
    class and a target sample to the extra class. The survey's equation 26 omits the reversal.
    """

    strength = 0.3

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.judge = build_discriminator(network, network.class_count + 1)

    def adaptation(self, source: SourceBatch, target: Batch) -> Losses:
        logits = self.judge(reverse_gradient(torch.cat([source.features, target.features])))
        labels = F.pad(source.labels, (0, len(target.images)), value=source.network.class_count)
        return {"domain": F.cross_entropy(logits, labels)}


class RADA(Method):
    """Relationship-aware adversarial domain adaptation (Wang et al. 2019).

    One discriminator has an output per class. A regularizer matches the inter-class relations of
    its last layer's weights to those of the classifier's weights.

    Departure: the regularizer is the KL divergence between correlation matrices with a small
    ridge, so it is scale-invariant and stays finite with more classes than features.
    """

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.judge = build_discriminator(network, network.class_count)

    def adaptation(self, source: SourceBatch, target: Batch) -> Losses:
        source_weights = F.one_hot(source.labels, source.network.class_count)
        target_weights = target.logits.detach().softmax(1)
        domain_losses = []
        for batch, class_weights in (source, source_weights), (target, target_weights):
            logits = self.judge(reverse_gradient(batch.features))
            domain_losses.append(
                _compute_class_weighted_loss(logits, class_weights, batch is target)
            )
        with torch.autocast(source.labels.device.type, enabled=False):
            divergence = _compute_correlation_divergence(
                source.network.classifier.weight, self.judge.layers[-1].get_parameter("weight")
            )
        return {
            "domain": torch.stack(domain_losses).mean(),
            "relations": RELATION_WEIGHT * divergence,
        }


class DiscriminativeDADA(Method):
    """Discriminative adversarial domain adaptation (Tang and Jia 2020).

    The classifier doubles as the discriminator: it has one extra logit, for the target domain.

    Departures: the source cross-entropy is applied at every step, where the paper alternates with
    it, and the target entropy trains only the encoder.
    """

    strength = 0.3

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.domain = nn.Linear(network.feature_dim, 1)

    def adaptation(self, source: SourceBatch, target: Batch) -> Losses:
        # The encoder's losses use frozen output layers, and the classifier's use detached features.
        frozen_target_logits = self._compute_frozen_logits(target)
        source_loss = self._compute_source_loss(
            self._compute_detached_logits(source), source.labels
        )
        target_loss = self._compute_target_loss(self._compute_detached_logits(target), True)
        classifier_loss = source_loss + target_loss

        target_loss = self._compute_target_loss(frozen_target_logits, False)
        source_loss = self._compute_source_loss(self._compute_frozen_logits(source), source.labels)
        return {
            "classifier": classifier_loss,
            "encoder": target_loss - source_loss,
            "entropy": compute_entropy(frozen_target_logits[:, :-1]),
        }

    def _compute_detached_logits(self, batch: Batch) -> Tensor:
        """Return (N, K + 1) logits whose gradient reaches only the output layers."""
        features = batch.features.detach()
        # This bypasses `batch.logits`, so the classifier's gradient has to be scaled here.
        class_logits = scale_gradient(batch.network.classifier(features), batch.strength)
        return torch.cat([class_logits, self.domain(features)], 1).float()

    def _compute_frozen_logits(self, batch: Batch) -> Tensor:
        """Return (N, K + 1) logits whose gradient reaches only the encoder."""
        class_logits = call_with_frozen_parameters(batch.network.classifier, batch.features)
        domain_logits = call_with_frozen_parameters(self.domain, batch.features)
        return torch.cat([class_logits, domain_logits], 1).float()

    @staticmethod
    def _compute_source_loss(logits: Tensor, labels: Tensor) -> Tensor:
        """Return the binary cross-entropy of p(label), with 1 - p(target) as its soft target."""
        probabilities = logits.softmax(1)
        label_probability = probabilities.take_along_dim(labels[:, None], 1)[:, 0]
        label_probability = label_probability.clamp(PROBABILITY_EPSILON, 1 - PROBABILITY_EPSILON)
        positive_term = (1 - probabilities[:, -1]) * label_probability.log()
        negative_term = probabilities[:, -1] * (-label_probability).log1p()
        return -(positive_term + negative_term).mean()

    @staticmethod
    def _compute_target_loss(logits: Tensor, is_target: bool) -> Tensor:
        """Return the binary loss of the domain logit against each class, weighted by p(class)."""
        class_weights = logits[:, :-1].detach().softmax(1)
        domain_log_odds = logits[:, -1:] - logits[:, :-1]
        return _compute_class_weighted_loss(domain_log_odds, class_weights, is_target)


def _compute_class_weighted_loss(logits: Tensor, class_weights: Tensor, is_target: bool) -> Tensor:
    """Sum the domain losses of `logits` (N, K) with `class_weights` (N, K), and average over N."""
    return (class_weights * compute_domain_loss(logits, is_target)).sum(1).mean()


def _compute_correlation_divergence(first_weights: Tensor, second_weights: Tensor) -> Tensor:
    """Return 2 KL(N(0, P) || N(0, Q)), for the row correlations P and Q of two (K, *) weights."""
    p, q = _compute_row_correlations(first_weights), _compute_row_correlations(second_weights)
    return torch.linalg.solve(q, p).trace() - p.logdet() + q.logdet() - len(p)


def _compute_row_correlations(weights: Tensor) -> Tensor:
    unit_rows = F.normalize(weights, dim=1)
    identity = torch.eye(len(weights), device=weights.device)
    return unit_rows @ unit_rows.T + CORRELATION_RIDGE * identity
