"""Optimal transport of the source rows onto the target distribution (Courty et al. 2017)."""

import warnings
from typing import Any

import numpy as np

from vda.classification.shallow.base import Adapter, DomainData
from vda.classification.shallow.classifiers import NearestNeighbour
from vda.classification.shallow.steps import Chain, IndexArray, Step, UnitLength
from vda.core.kernel_features import compute_squared_distances
from vda.core.subsampling import subsample_uniformly
from vda.core.subspaces import FeatureMatrix

MEDIAN_SAMPLE_ROWS = 256  # Rows of the cost matrix that estimate its median; empirical.
MAX_SINKHORN_EXPONENT = 60  # Beyond this, float32 would flush the Gibbs kernel to zero.
SINKHORN_RELATIVE_TOLERANCE = 1e-3  # On the target marginal; empirical.
MAX_SINKHORN_ITERATIONS = 500  # Empirical.
CLASS_MASS_FLOOR = 0.01  # Keeps the gradient of the square root finite at 0; empirical.


class ExactTransport(Adapter):
    """Unregularized optimal transport, with a barycentric mapping.

    Each source row moves to the mean of the target rows, weighted by the transport plan. The cost
    is the squared Euclidean distance, divided by its median.

    Parameters
    ----------
    normalize : bool, default=True
        Whether to L2-normalize the rows first.
    classifier : estimator, default=None
        Base classifier. None means one nearest neighbour.

    Attributes
    ----------
    transported_ : ndarray of shape (n_source_rows, n_features)
        The transported source, in the row order of `X`.
    """

    max_rows = 10_000

    def __init__(self, normalize: bool = True, classifier: Any = None) -> None:
        self.normalize = normalize
        self.classifier = classifier

    def _fit(self, data: DomainData) -> None:
        source, target = self._transform_target(data.source), self._transform_target(data.target)
        centre = target.mean(0)
        source, target = source - centre, target - centre
        cost = compute_squared_distances(source.astype(np.float32), target.astype(np.float32))
        cost /= np.median(subsample_uniformly(cost, MEDIAN_SAMPLE_ROWS)) or 1
        # Row and column offsets do not change the plan. They give each row and column a zero
        # cost, whose kernel entry cannot underflow.
        cost -= cost.min(1, keepdims=True)
        cost -= cost.min(0)
        plan = self._solve_plan(cost, data.labels)
        row_masses = plan.sum(1, keepdims=True)
        if not (row_masses > 0).all():
            raise ValueError(
                f"{type(self).__name__}: the transport plan underflowed. Increase regularization."
            )
        transported = plan @ target.astype(plan.dtype) / row_masses + centre
        self.transported_ = self._restore_source_order(transported)
        self._fit_classifier(transported, data)

    def _solve_plan(self, cost: np.ndarray, labels: IndexArray) -> FeatureMatrix:
        """Return the (Ns, Nt) transport plan for `cost` (Ns, Nt) and the source `labels` (Ns,)."""
        import ot  # Deferred, because POT imports torch if it is installed.

        return ot.emd(*_make_uniform_marginals(cost), cost.astype(float), numItermax=10**8)

    def _get_target_transform(self) -> Step:
        return UnitLength() if self.normalize else Chain()

    def _build_default_classifier(self) -> Any:
        return NearestNeighbour()


class EntropicTransport(ExactTransport):
    """Optimal transport with entropic regularization, solved by Sinkhorn (Cuturi 2013).

    Parameters
    ----------
    regularization : float, default=0.05
        Weight of the entropy, relative to the median cost. Larger values give a smoother plan.
    normalize : bool, default=True
        Whether to L2-normalize the rows first.
    classifier : estimator, default=None
        Base classifier. None means one nearest neighbour.
    """

    def __init__(
        self, regularization: float = 0.05, normalize: bool = True, classifier: Any = None
    ) -> None:
        super().__init__(normalize, classifier)
        self.regularization = regularization

    def _solve_plan(self, cost: np.ndarray, labels: IndexArray) -> FeatureMatrix:
        import ot  # Deferred, because POT imports torch if it is installed.

        np.minimum(cost, MAX_SINKHORN_EXPONENT * self.regularization, out=cost)
        source_marginal, target_marginal = _make_uniform_marginals(cost, np.float32)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sinkhorn did not converge")
            return ot.sinkhorn(
                source_marginal,
                target_marginal,
                cost,
                self.regularization,
                stopThr=SINKHORN_RELATIVE_TOLERANCE * np.linalg.norm(target_marginal),
                numItermax=MAX_SINKHORN_ITERATIONS,
            )


class ClassTransport(EntropicTransport):
    """Entropic transport with class regularization (Courty, Flamary and Tuia 2014).

    Penalizes the square root of the mass that a target row receives from each class, so that it
    receives mass from few classes.

    Parameters
    ----------
    regularization : float, default=0.05
        Weight of the entropy, relative to the median cost.
    sparsity : float, default=0.1
        Weight of the class penalty.
    n_rounds : int, default=10
        Number of majorization-minimization rounds. Each runs Sinkhorn once.
    normalize : bool, default=True
        Whether to L2-normalize the rows first.
    classifier : estimator, default=None
        Base classifier. None means one nearest neighbour.
    """

    def __init__(
        self,
        regularization: float = 0.05,
        sparsity: float = 0.1,
        n_rounds: int = 10,
        normalize: bool = True,
        classifier: Any = None,
    ) -> None:
        super().__init__(regularization, normalize, classifier)
        self.sparsity = sparsity
        self.n_rounds = n_rounds

    def _solve_plan(self, cost: np.ndarray, labels: IndexArray) -> FeatureMatrix:
        # POT's solver for this penalty has an absolute floor, which swamps the masses of a
        # thousand rows. Here the floor is relative to a target row's mass.
        class_membership = (labels == np.unique(labels)[:, None]).astype(np.float32)
        target_count = cost.shape[1]
        penalty_gradient = np.zeros((len(class_membership), target_count), np.float32)
        for _ in range(self.n_rounds):
            plan = super()._solve_plan(cost + penalty_gradient[labels], labels)
            class_fractions = class_membership @ plan * target_count
            penalty_gradient = self.sparsity / (2 * np.sqrt(class_fractions + CLASS_MASS_FLOOR))
            penalty_gradient -= penalty_gradient.min(0)
        return plan


def _make_uniform_marginals(cost: np.ndarray, dtype: type = np.float64) -> list[np.ndarray]:
    return [np.full(size, 1 / size, dtype) for size in cost.shape]
