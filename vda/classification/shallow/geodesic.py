"""Features from the subspaces on the geodesic between the source and target PCA subspaces."""

from typing import Any

import numpy as np

from vda.classification.shallow.base import LinearAligner
from vda.classification.shallow.classifiers import NearestNeighbour
from vda.core.subspaces import Affine, FeatureMatrix, Geodesic, compute_principal_axes


def compute_geodesic(source: FeatureMatrix, target: FeatureMatrix, n_components: int) -> Geodesic:
    """Return the geodesic between the `n_components`-D PCA subspaces of `source` and `target`."""
    _, source_basis = compute_principal_axes(source, n_components)
    _, target_basis = compute_principal_axes(target, n_components)
    return Geodesic(source_basis, target_basis)


class GFK(LinearAligner):
    """Geodesic flow kernel (Gong et al. 2012), as an explicit feature map.

    Departure: `n_components` is a parameter, not selected by subspace disagreement.

    Parameters
    ----------
    n_components : int, default=20
        Dimension of the subspaces.
    classifier : estimator, default=None
        Base classifier. None means one nearest neighbour.
    """

    def __init__(self, n_components: int = 20, classifier: Any = None) -> None:
        self.n_components = n_components
        self.classifier = classifier

    def align(self, source: FeatureMatrix, target: FeatureMatrix) -> tuple[Affine, Affine]:
        """Return maps that centre `source` (Ns, D) and `target` (Nt, D), then project them."""
        matrix = self._compute_projection(compute_geodesic(source, target, self.n_components))
        return Affine(source.mean(0), matrix), Affine(target.mean(0), matrix)

    def _compute_projection(self, geodesic: Geodesic) -> FeatureMatrix:
        return geodesic.compute_kernel_root()

    def _build_default_classifier(self) -> Any:
        return NearestNeighbour()


class GFS(GFK):
    """Geodesic flow sampling (Gopalan et al. 2011): concatenated projections on the subspaces.

    Departure: the classifier takes the projections directly, without partial least squares.

    Parameters
    ----------
    n_components : int, default=20
        Dimension of the subspaces.
    n_subspaces : int, default=8
        Number of evenly spaced subspaces on the geodesic, including both ends.
    classifier : estimator, default=None
        Base classifier. None means one nearest neighbour.
    """

    def __init__(
        self, n_components: int = 20, n_subspaces: int = 8, classifier: Any = None
    ) -> None:
        super().__init__(n_components, classifier)
        self.n_subspaces = n_subspaces

    def _compute_projection(self, geodesic: Geodesic) -> FeatureMatrix:
        fractions = np.linspace(0, 1, self.n_subspaces)
        return np.hstack([geodesic.interpolate(fraction) for fraction in fractions])
