"""Feature augmentation, and the weighting and selection of source domains."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import softmax

from tests.classification.shallow.reference import (
    PARTIAL_TARGET_LABELS,
    ROW_COUNT,
    SOURCE,
    SOURCE_COUNT,
    TARGET,
    TARGET_COUNT,
    TARGET_LABELS,
    compute_pca_basis,
    fit_and_embed,
    make_problem,
)
from vda.classification import DomainAdaptationMachine, FeatureAugmentation, RankOfDomain
from vda.core.subspaces import normalize_rows

NEAR_SOURCE = TARGET + 0.05 * SOURCE[:TARGET_COUNT]
FAR_SOURCE = (TARGET[:, ::-1] + 2) * np.linspace(0.2, 3, 6)


def fit_on_two_sources(estimator):
    """Fit on FAR_SOURCE, whose labels are permuted, and on NEAR_SOURCE."""
    labels = np.r_[(TARGET_LABELS + 1) % 3, TARGET_LABELS]
    sources = np.repeat(["far", "near"], TARGET_COUNT)
    return estimator.fit(np.vstack([FAR_SOURCE, NEAR_SOURCE]), labels, TARGET, sources=sources)


def test_feature_augmentation_doubles_inner_products_within_domain():
    centred = np.vstack([SOURCE, TARGET]) - SOURCE.mean(0)
    augmented = fit_and_embed(FeatureAugmentation(), y_target=PARTIAL_TARGET_LABELS)
    is_source = np.arange(ROW_COUNT) < SOURCE_COUNT
    is_same_domain = is_source[:, None] == is_source
    assert augmented @ augmented.T == pytest.approx(centred @ centred.T * (1 + is_same_domain))


def test_rank_of_domain_selects_nearest_source():
    estimator = fit_on_two_sources(RankOfDomain(n_components=2))
    far_basis, target_basis = compute_pca_basis(FAR_SOURCE, 2), compute_pca_basis(TARGET, 2)
    u, cosines, vt = np.linalg.svd(far_basis.T @ target_basis)
    variance_ratios = (FAR_SOURCE @ far_basis @ u).var(0) / (TARGET @ target_basis @ vt.T).var(0)
    symmetric_kl = (variance_ratios + 1 / variance_ratios - 2) / 2
    assert estimator.distances_[0] == pytest.approx(np.mean(np.arccos(cosines) * symmetric_kl))
    assert estimator.sources_[estimator.distances_.argmin()] == "near"
    assert estimator.score(TARGET, TARGET_LABELS) > 0.9


def test_rank_of_domain_handles_class_missing_from_selected_source():
    source, y, target, _ = make_problem()
    sources = np.where((y == 0) | (np.arange(len(y)) < 9), "far", "near")
    source[sources == "far"] *= [1, 9] * 4
    near_source = source[sources == "near"]
    y_target = [0, *[None] * (len(near_source) - 1)]  # The class that the near source lacks.
    estimator = RankOfDomain(2).fit(source, y, near_source, y_target, sources=sources)
    assert set(estimator.to_step()(target).argmax(1)) == set(estimator.predict(target)) == {1, 2}


def test_dam_weights_sources_by_mmd_and_minimizes_objective():
    estimator = fit_on_two_sources(DomainAdaptationMachine(gamma=0.7))
    unit_rows = normalize_rows(np.vstack([FAR_SOURCE, NEAR_SOURCE, TARGET]))
    kernel = np.exp(-0.7 * cdist(unit_rows, unit_rows, "sqeuclidean"))
    mmd_vectors = np.array([[1, 0, -1], [0, 1, -1]]).repeat(TARGET_COUNT, axis=1)
    squared_mmds = np.diag(mmd_vectors @ kernel @ mmd_vectors.T)
    expected_relevance = softmax(-squared_mmds / squared_mmds.mean())
    assert estimator.relevance_ == pytest.approx(expected_relevance, abs=1e-4)

    features, weights = estimator.preprocessing_(TARGET), estimator.classifier_.weights
    loss_gradient = sum(
        relevance * features.T @ features @ (weights - svm_weights)
        for relevance, svm_weights in zip(estimator.relevance_, estimator.source_svms_, strict=True)
    )
    assert loss_gradient + weights == pytest.approx(0, abs=1e-8)
