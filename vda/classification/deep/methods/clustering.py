"""Methods that cluster the target features around one centre per class."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vda.classification.deep.methods.adversarial import ADDA, DANN
from vda.classification.deep.methods.base import Batch, ClassMeans, Losses, SourceBatch
from vda.classification.deep.methods.losses import compute_gan_losses, compute_pairwise_mse
from vda.classification.deep.network import Network
from vda.core.adversarial import call_with_frozen_parameters

TRIPLET_MARGIN = 1.0  # Empirical.
PSEUDO_LABEL_THRESHOLD = 0.99  # On the confidence, in DIAL; empirical.


class MADDA(ADDA):
    """Metric-based ADDA (Laradji and Babanezhad 2018).

    Burn-in uses the triplet loss. ADDA follows, with the centre-magnet loss: the distance of each
    target sample to the nearest source class mean.

    Departures: all triplets in a batch are used, and a linear classifier on detached features
    replaces the nearest-neighbour classifier.
    """

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.centres = ClassMeans(network)

    def compute_source_losses(self, source: SourceBatch) -> Losses:
        self.centres.update(source)
        features = source.outputs.features
        triplet_loss = _compute_triplet_loss(features, source.labels)
        logits = source.network.classifier(features.detach()).float()
        return {"triplet": triplet_loss, "class": F.cross_entropy(logits, source.labels)}

    def adaptation(self, source: SourceBatch, target: Batch) -> Losses:
        magnet_loss = compute_pairwise_mse(target.features, self.centres.means).amin(1).mean()
        return super().adaptation(source, target) | {"magnet": magnet_loss}


class DIAL(DANN):
    """Domain-invariant adversarial learning (Zhang et al. 2018).

    DANN, plus the centre loss on the source and on confidently pseudo-labelled target samples.
    """

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.centres = ClassMeans(network)

    def compute_source_losses(self, source: SourceBatch) -> Losses:
        self.centres.update(source)
        return super().compute_source_losses(source)

    def adaptation(self, source: SourceBatch, target: Batch) -> Losses:
        means = self.centres.means
        is_confident = target.logits.softmax(1).amax(1) >= PSEUDO_LABEL_THRESHOLD
        target_distances = (target.features - means[target.pseudo_labels]).square().mean(1)
        return super().adaptation(source, target) | {
            "source_centres": F.mse_loss(source.features, means[source.labels]),
            "target_centres": (target_distances * is_confident).mean(),
        }


class RobustClustering(ADDA):
    """Discriminative clustering for robust domain adaptation (Wang et al. 2019).

    ADDA, plus deep embedded clustering (DEC) of the target, and a dissimilarity loss that makes the
    classifier assign different classes to different centroids.

    Departures: the centroids are initialized to the source class means. The survey's equation 63
    has f_c in its sum, where Xie et al. 2016 have f_c'.
    """

    balances_clusters: ClassVar[bool] = True  # Whether DEC's target divides by the cluster sizes.

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.centres = ClassMeans(network)
        # The centroids are the class means plus these learned offsets.
        self.shifts = nn.Parameter(torch.zeros_like(self.centres.means))

    def compute_source_losses(self, source: SourceBatch) -> Losses:
        self.centres.update(source)
        return super().compute_source_losses(source)

    def get_clustering_features(self, source: SourceBatch, target: Batch) -> Tensor:
        """Return the (N, D) features of `source` and `target` that are clustered."""
        return target.features

    def adaptation(self, source: SourceBatch, target: Batch) -> Losses:
        features = self.get_clustering_features(source, target)
        centroids = self.centres.means + self.shifts

        # DEC: soft assignments from a Student's t kernel, and their sharpened target distribution.
        squared_distances = features.shape[1] * compute_pairwise_mse(features, centroids)
        assignments = F.normalize(1 / (1 + squared_distances), p=1, dim=1)
        cluster_sizes = assignments.sum(0) if self.balances_clusters else 1
        sharpened = F.normalize(assignments.square() / cluster_sizes, p=1, dim=1).detach()

        centroid_logits = call_with_frozen_parameters(source.network.classifier, centroids)
        centroid_probabilities = centroid_logits.float().softmax(1)
        similarities = (centroid_probabilities[:, None] * centroid_probabilities).sum(2)
        off_diagonal = similarities * (1 - torch.eye(len(centroids), device=centroids.device))

        return compute_gan_losses(self.judge, self.extract_frozen_features(source), features) | {
            "clustering": F.kl_div(assignments.log(), sharpened, reduction="batchmean"),
            "dissimilarity": torch.linalg.norm(off_diagonal),
        }


class PartialClustering(RobustClustering):
    """`RobustClustering` for a target that lacks some classes.

    Half of the clustered batch is source images, without their labels, so no cluster is empty.
    """

    def get_clustering_features(self, source: SourceBatch, target: Batch) -> Tensor:
        return torch.cat([target.features, source.features])


class ImbalancedClustering(PartialClustering):
    """`RobustClustering` for a target whose class proportions differ from the source's.

    Departure: it is the partial setting without the division by f_c, which favours equal clusters.
    """

    balances_clusters = False


def _compute_triplet_loss(features: Tensor, labels: Tensor) -> Tensor:
    """Return the mean hinge loss over all triplets of `features` (N, D) with `labels` (N,)."""
    distances = compute_pairwise_mse(features, features)
    is_same_class = labels[:, None] == labels
    is_positive = is_same_class & ~torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    # These (N, N, N) tensors are indexed by anchor, positive and negative.
    is_triplet = is_positive[..., None] & ~is_same_class[:, None]
    violations = (distances[..., None] - distances[:, None] + TRIPLET_MARGIN).relu() * is_triplet
    return violations.sum() / is_triplet.sum().clamp(min=1)
