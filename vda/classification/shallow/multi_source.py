"""Multi-source methods. The `sources` argument of `fit` gives the domain of each source row."""

from typing import Any

import numpy as np
from sklearn.base import clone

from vda.classification.shallow.base import Adapter, DomainData, FeatureAdapter
from vda.classification.shallow.geodesic import GFK, compute_geodesic
from vda.classification.shallow.kernel_terms import Kernel, build_kernel_map
from vda.classification.shallow.linear import LinearAdapter, encode_signs, fit_one_vs_rest_svm
from vda.classification.shallow.steps import FLOAT64_TINY, Centred, Chain, Copies, Scaled, Step
from vda.core.subspaces import Affine, FeatureMatrix, compute_scatter_matrix


class FeatureAugmentation(FeatureAdapter):
    """Feature augmentation (Daumé 2007). Needs target labels.

    The augmented features have one block that is common to all domains, and one block per domain,
    which is zero for the rows of other domains.

    Parameters
    ----------
    classifier : estimator, default=None
        Base classifier. None means logistic regression.
    """

    needs_target_labels = True

    def __init__(self, classifier: Any = None) -> None:
        self.classifier = classifier

    def _fit_transforms(self, data: DomainData) -> None:
        self.mean_ = data.source.mean(0)

    def _fit(self, data: DomainData) -> None:
        self._fit_transforms(data)
        augmented = np.empty((len(data.source), self._count_blocks() * data.source.shape[1]))
        for source_id, mask in enumerate(data.source_masks):
            augmented[mask] = self._build_augmentation(source_id)(data.source[mask])
        self._fit_classifier(augmented, data)

    def _get_target_transform(self) -> Step:
        return self._build_augmentation(domain_id=len(self.sources_))

    def _transform_source(self, features: FeatureMatrix) -> FeatureMatrix:
        if len(self.sources_) > 1:
            raise ValueError(
                f"domain='source' is ambiguous with {len(self.sources_)} sources; "
                "only target rows can be transformed"
            )
        return self._build_augmentation(domain_id=0)(features)

    def _count_blocks(self) -> int:
        """Count the common block, one block per source, and the target's block."""
        return len(self.sources_) + 2

    def _build_augmentation(self, domain_id: int) -> Step:
        factors = np.zeros(self._count_blocks())
        factors[[0, 1 + domain_id]] = 1
        return Chain([Scaled(self.mean_, 1.0), Copies(factors)])


class DomainAdaptationMachine(LinearAdapter):
    """Domain adaptation machine (Duan et al. 2009).

    A least-squares classifier on the target. It fits the label of a labelled row, and otherwise
    the weighted mean of the scores of one SVM per source.

    Departures: every loss is squared, and MMD^2 is divided by its mean over the sources.

    Parameters
    ----------
    C : float, default=1.0
        Inverse regularization strength of the source SVMs.
    regularization : float, default=1.0
        Strength of the L2 penalty on the target classifier.
    sharpness : float, default=1.0
        A source's weight is proportional to exp(-sharpness * MMD^2). 0 gives equal weights.
    kernel : {"linear", "rbf"}, default="rbf"
        The kernel function.
    gamma : float, default=None
        Coefficient of the RBF kernel. None means 1 / the median squared distance between rows.
    n_centres : int, default=1024
        Number of rows in the Nystroem approximation of the RBF kernel.
    normalize : bool, default=True
        Whether to L2-normalize the rows before the kernel.

    Attributes
    ----------
    relevance_ : ndarray of shape (n_sources,)
        The weight of each of `sources_`. The weights sum to 1.
    """

    def __init__(
        self,
        C: float = 1.0,
        regularization: float = 1.0,
        sharpness: float = 1.0,
        kernel: Kernel = "rbf",
        gamma: float | None = None,
        n_centres: int = 1024,
        normalize: bool = True,
    ) -> None:
        self.C = C
        self.regularization = regularization
        self.sharpness = sharpness
        self.kernel = kernel
        self.gamma = gamma
        self.n_centres = n_centres
        self.normalize = normalize

    def _fit_weights(self, data: DomainData) -> FeatureMatrix:
        kernel_map = build_kernel_map(data, self.kernel, self.gamma, self.n_centres, self.normalize)
        self.preprocessing_ = Chain([kernel_map, Centred.from_features(kernel_map(data.source))])
        source, target = self.preprocessing_(data.source), self.preprocessing_(data.target)

        mean_differences = [source[mask].mean(0) - target.mean(0) for mask in data.source_masks]
        squared_mmds = np.square(mean_differences).sum(1)
        excess = squared_mmds - squared_mmds.min()
        relevance = np.exp(-self.sharpness * excess / (squared_mmds.mean() or 1))
        self.relevance_ = relevance / relevance.sum()

        signs = encode_signs(data.labels, data.class_count)
        self.source_svms_ = np.array(
            [fit_one_vs_rest_svm(source[mask], signs[mask], self.C) for mask in data.source_masks]
        )
        scores = target @ np.average(self.source_svms_, axis=0, weights=self.relevance_)
        _, target_signs = self._prepare_labelled_target(data)
        scores[data.is_labelled] = target_signs
        ridge = self.regularization * np.eye(target.shape[1])
        return np.linalg.solve(compute_scatter_matrix(target) + ridge, target.T @ scores)


class RankOfDomain(Adapter):
    """Rank of domain (Gong et al. 2012): adapt from the one source nearest to the target.

    Parameters
    ----------
    n_components : int, default=20
        Dimension of the PCA subspaces that are compared.
    estimator : Adapter, default=None
        The method that is fitted on the selected source. None means `GFK(n_components)`.

    Attributes
    ----------
    distances_ : ndarray of shape (n_sources,)
        The distance of each of `sources_` to the target: the mean, over the principal angles, of
        the angle times the symmetric KL divergence between the domains' 1-D Gaussians along the
        corresponding principal vectors.
    """

    def __init__(self, n_components: int = 20, estimator: Any = None) -> None:
        self.n_components = n_components
        self.estimator = estimator

    def to_step(self) -> Step:
        """Return the fitted model as a `Step` from (N, Dt) target rows to (N, K) confidences."""
        fitted_classes = self.classifier_.classes_  # The selected source may lack a class.
        class_selection = np.eye(len(self.classes_))[fitted_classes]
        to_all_classes = Affine(np.zeros(len(fitted_classes)), class_selection)
        return Chain([super().to_step(), to_all_classes])

    def _fit(self, data: DomainData) -> None:
        self.distances_ = np.array(
            [self._compute_distance(data.source[mask], data.target) for mask in data.source_masks]
        )
        mask = data.source_masks[self.distances_.argmin()]
        # Ignore the target labels of classes that the selected source lacks.
        is_usable = np.isin(data.target_labels, data.labels[mask])
        target_labels = np.where(is_usable, data.target_labels, np.nan)
        weights = None if data.sample_weight is None else data.sample_weight[mask]
        self.classifier_ = clone(self._get_base_classifier()).fit(
            data.source[mask], data.labels[mask], data.target, target_labels, weights
        )

    def _compute_distance(self, source: FeatureMatrix, target: FeatureMatrix) -> float:
        geodesic = compute_geodesic(source, target, self.n_components)
        source_variances = (source @ geodesic.start).var(0)
        target_variances = (target @ geodesic.end).var(0)
        ratios = (source_variances + FLOAT64_TINY) / (target_variances + FLOAT64_TINY)
        symmetric_kl = (ratios + 1 / ratios) / 2 - 1
        return float(np.mean(geodesic.angles * symmetric_kl))

    def _get_base_classifier(self) -> Any:
        return GFK(self.n_components) if self.estimator is None else self.estimator
