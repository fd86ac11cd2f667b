"""TCA, JDA and TJM: projections that keep variance and minimize the MMD between the domains."""

from typing import Any

import numpy as np

from vda.classification.shallow.base import DomainData, LinearAligner
from vda.classification.shallow.classifiers import NearestNeighbour
from vda.classification.shallow.kernel_terms import (
    Kernel,
    TransferEigenproblem,
    build_kernel_map,
    compute_mmd_factor,
)
from vda.classification.shallow.steps import Chain, Step, UnitLength
from vda.core.subspaces import Affine, FeatureMatrix, compute_rms_norm, compute_scatter_matrix

MIN_INVERSE_PENALTY = 1e-8  # Keeps TJM's l2,1 penalty finite for a row whose norm is 0.


class TCA(LinearAligner):
    """Transfer component analysis (Pan et al. 2011), scaled as in Long et al. 2013.

    Parameters
    ----------
    n_components : int, default=30
        Dimension of the embedding.
    regularization : float, default=1.0
        Weight of the L2 penalty on the projection, relative to the MMD.
    kernel : {"linear", "rbf"}, default="linear"
        The kernel function.
    gamma : float, default=None
        Coefficient of the RBF kernel. None means 1 / the median squared distance between rows.
    n_centres : int, default=512
        Number of rows in the Nystroem approximation of the RBF kernel.
    normalize : bool, default=True
        Whether to L2-normalize the rows before and after the projection.
    classifier : estimator, default=None
        Base classifier. None means one nearest neighbour.
    """

    def __init__(
        self,
        n_components: int = 30,
        regularization: float = 1.0,
        kernel: Kernel = "linear",
        gamma: float | None = None,
        n_centres: int = 512,
        normalize: bool = True,
        classifier: Any = None,
    ) -> None:
        self.n_components = n_components
        self.regularization = regularization
        self.kernel = kernel
        self.gamma = gamma
        self.n_centres = n_centres
        self.normalize = normalize
        self.classifier = classifier

    def align(self, source: FeatureMatrix, target: FeatureMatrix) -> tuple[Affine, Affine]:
        """Return the linear TCA projection of `source` (Ns, D) and `target` (Nt, D), twice.

        It ignores `kernel` and `normalize`, which are not affine.
        """
        rms_norm = compute_rms_norm(source)
        matrix = self._solve_marginal(source / rms_norm, target / rms_norm) / rms_norm
        projection = Affine(np.zeros(len(matrix)), matrix)
        return projection, projection

    def _fit_transforms(self, data: DomainData) -> None:
        self.kernel_map_ = build_kernel_map(
            data, self.kernel, self.gamma, self.n_centres, self.normalize
        )
        source, target = self.kernel_map_(data.source), self.kernel_map_(data.target)
        self.components_ = self._compute_components(source, target, data)

    def _compute_components(
        self, source: FeatureMatrix, target: FeatureMatrix, data: DomainData
    ) -> FeatureMatrix:
        """Return the (D, n_components) projection of the kernel features `source` and `target`."""
        return self._solve_marginal(source, target)

    def _solve_marginal(self, source: FeatureMatrix, target: FeatureMatrix) -> FeatureMatrix:
        problem = TransferEigenproblem(source, target)
        return self._solve_projection(problem, compute_mmd_factor(source, target))

    def _solve_projection(
        self, problem: TransferEigenproblem, mmd_factor: FeatureMatrix
    ) -> FeatureMatrix:
        directions = problem.solve_ridge(mmd_factor, self.regularization, self.n_components)
        return problem.basis @ directions

    def _build_embedding(self, components: FeatureMatrix) -> Step:
        projection = Affine(np.zeros(len(components)), components)
        return Chain([projection, UnitLength()]) if self.normalize else projection

    def _get_target_transform(self) -> Step:
        return Chain([self.kernel_map_, self._build_embedding(self.components_)])

    def _transform_source(self, features: FeatureMatrix) -> FeatureMatrix:
        return self._transform_target(features)

    def _build_default_classifier(self) -> Any:
        return NearestNeighbour()


class _IterativeTCA(TCA):
    """Base class of the TCA variants that solve the eigenproblem `n_rounds` times."""

    def __init__(
        self,
        n_components: int = 30,
        regularization: float = 1.0,
        n_rounds: int = 10,
        kernel: Kernel = "linear",
        gamma: float | None = None,
        n_centres: int = 512,
        normalize: bool = True,
        classifier: Any = None,
    ) -> None:
        super().__init__(
            n_components, regularization, kernel, gamma, n_centres, normalize, classifier
        )
        self.n_rounds = n_rounds

    def align(self, source: FeatureMatrix, target: FeatureMatrix) -> tuple[Affine, Affine]:
        raise ValueError(f"{type(self).__name__} is not a linear aligner. Use TCA.")


class JDA(_IterativeTCA):
    """Joint distribution adaptation (Long et al. 2013).

    TCA that also matches the per-class means, using the previous round's target pseudo-labels.

    Parameters
    ----------
    n_components : int, default=30
        Dimension of the embedding.
    regularization : float, default=1.0
        Weight of the L2 penalty on the projection, relative to the MMD.
    n_rounds : int, default=10
        Number of rounds. The first has no pseudo-labels, so it equals TCA.
    kernel : {"linear", "rbf"}, default="linear"
        The kernel function.
    gamma : float, default=None
        Coefficient of the RBF kernel. None means 1 / the median squared distance between rows.
    n_centres : int, default=512
        Number of rows in the Nystroem approximation of the RBF kernel.
    normalize : bool, default=True
        Whether to L2-normalize the rows before and after the projection.
    classifier : estimator, default=None
        Base classifier. None means one nearest neighbour.
    """

    def _compute_components(
        self, source: FeatureMatrix, target: FeatureMatrix, data: DomainData
    ) -> FeatureMatrix:
        problem = TransferEigenproblem(source, target)
        components = self._solve_projection(problem, compute_mmd_factor(source, target))
        for _ in range(self.n_rounds - 1):
            embedding = self._build_embedding(components)
            pseudo_labels = self._predict_pseudo_labels(embedding(source), embedding(target), data)
            mmd_factor = compute_mmd_factor(source, target, (data.labels, pseudo_labels))
            components = self._solve_projection(problem, mmd_factor)
        return components


class TJM(_IterativeTCA):
    """Transfer joint matching (Long et al. 2014).

    TCA with an l2,1 penalty on the source rows of the coefficient matrix A, which suppresses the
    source samples that are dissimilar to the target.

    Parameters
    ----------
    n_components : int, default=30
        Dimension of the embedding.
    regularization : float, default=1.0
        Weight of the penalty on A, relative to the MMD.
    n_rounds : int, default=10
        Number of reweighting iterations for the l2,1 penalty.
    kernel : {"linear", "rbf"}, default="linear"
        The kernel function.
    gamma : float, default=None
        Coefficient of the RBF kernel. None means 1 / the median squared distance between rows.
    n_centres : int, default=512
        Number of rows in the Nystroem approximation of the RBF kernel.
    normalize : bool, default=True
        Whether to L2-normalize the rows before and after the projection.
    classifier : estimator, default=None
        Base classifier. None means one nearest neighbour.
    """

    def _compute_components(
        self, source: FeatureMatrix, target: FeatureMatrix, data: DomainData
    ) -> FeatureMatrix:
        # In the notation of TransferEigenproblem, each round's penalty is A' G A for a diagonal G,
        # which is 1 on the target rows. The A of least penalty with U' A = B is
        # G^-1 U (U' G^-1 U)^-1 B, so no round needs an (N, N) matrix.
        problem = TransferEigenproblem(source, target)
        mmd_factor = compute_mmd_factor(source, target)
        source_u = source @ (problem.basis / problem.eigenvalues)  # The source rows of U.
        target_gram = np.eye(source_u.shape[1]) - compute_scatter_matrix(source_u)  # As U'U = I.
        inverse_penalties = np.ones(len(source))  # The diagonal of G^-1 on the source rows.
        for _ in range(self.n_rounds):
            source_gram = compute_scatter_matrix(source_u * np.sqrt(inverse_penalties)[:, None])
            penalty = np.linalg.inv(source_gram + target_gram)
            directions = problem.solve(mmd_factor, self.regularization * penalty, self.n_components)
            dual = penalty @ directions
            source_a = inverse_penalties[:, None] * (source_u @ dual)  # The source rows of A.
            target_squared_norms = (dual * (target_gram @ dual)).sum(0)
            column_norms = np.sqrt(np.square(source_a).sum(0) + target_squared_norms)
            row_norms = np.linalg.norm(source_a / column_norms, axis=1)
            inverse_penalties = 2 * row_norms + MIN_INVERSE_PENALTY
        return problem.basis @ (directions / column_norms)
