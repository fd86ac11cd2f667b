"""GFK and GFS against numerical integration along the geodesic."""

import numpy as np
import pytest

from tests.classification.shallow.reference import SOURCE, TARGET, compute_pca_basis
from vda.classification import GFK, GFS


def test_gfk_equals_geodesic_integral_and_gfs_converges_to_it():
    subspace_count = 400
    source_basis, target_basis = compute_pca_basis(SOURCE, 2), compute_pca_basis(TARGET, 2)
    # The Grassmannian's logarithm and exponential maps (Edelman, Arias and Smith 1998).
    tangent = target_basis @ np.linalg.inv(source_basis.T @ target_basis) - source_basis
    u, singular_values, vt = np.linalg.svd(tangent, full_matrices=False)
    fractions = (np.arange(subspace_count)[:, None] + 0.5) / subspace_count
    bases = [
        source_basis @ vt.T * np.cos(angles) + u * np.sin(angles)
        for angles in fractions * np.arctan(singular_values)
    ]
    expected = np.mean([basis @ basis.T for basis in bases], axis=0)

    gfk_matrix = GFK(2).align(SOURCE, TARGET)[0].matrix
    gfs_matrix = GFS(2, subspace_count).align(SOURCE, TARGET)[0].matrix
    assert gfk_matrix @ gfk_matrix.T == pytest.approx(expected, abs=1e-5)
    assert gfs_matrix @ gfs_matrix.T / subspace_count == pytest.approx(expected, abs=2e-3)
