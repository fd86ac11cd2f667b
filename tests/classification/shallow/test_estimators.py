"""The scikit-learn interface that all shallow estimators implement."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import sklearn
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

from tests.classification.shallow.reference import make_problem
from vda import classification
from vda.classification import ASVM, CORAL, JDA, KMM, SubspaceAlignment
from vda.classification.shallow.steps import deserialize_step, serialize_step

LABELLED_COUNT = 6  # Two target rows per class.
QUERY_ROWS = np.random.default_rng(1).normal(1, 2, (200, 8))

parametrize_estimators = pytest.mark.parametrize("name", classification.__all__)


def fit_estimator(name, source, y, target, y_target, labelled_rows=range(LABELLED_COUNT)):
    """Fit with default parameters. A supervised method gets the labels of `labelled_rows`."""
    estimator = getattr(classification, name)()
    if not estimator.needs_target_labels:
        return estimator.fit(source, y, target)
    partial_labels = [
        label if row in labelled_rows else None for row, label in enumerate(y_target.tolist())
    ]
    return estimator.fit(source, y, target, partial_labels)


@parametrize_estimators
def test_default_parameters_suit_any_feature_scale(name):
    source, y, target, y_target = make_problem()
    for scale in 1e-4, 1, 1e4:
        estimator = fit_estimator(name, source * scale, y, target * scale, y_target)
        assert estimator.score(target * scale, y_target) > 0.85


@parametrize_estimators
def test_predictions_are_invariant_to_row_order_label_dtype_and_pickling(name):
    source, y, target, y_target = make_problem()
    expected = fit_estimator(name, source, y, target, y_target).predict(QUERY_ROWS)
    source_order = np.random.default_rng(2).permutation(len(source))
    target_order = np.random.default_rng(2).permutation(len(target))
    labelled_rows = np.flatnonzero(target_order < LABELLED_COUNT)
    for classes in (
        np.array([-1, 0, 7]),
        np.array([3, 200, 255], np.uint8),
        np.array(["a", "b", "é"]),
    ):
        inputs = (
            source[source_order],
            classes[y][source_order],
            target[target_order],
            classes[y_target][target_order],
        )
        for array in inputs:
            array.flags.writeable = False
        estimator = fit_estimator(name, *inputs, labelled_rows)
        actual = pickle.loads(pickle.dumps(estimator)).predict(QUERY_ROWS)
        assert actual.dtype == classes.dtype
        assert (actual == classes[expected]).all()
    assert clone(estimator).get_params() == estimator.get_params()
    if hasattr(estimator, "predict_proba"):
        probabilities = estimator.predict_proba(QUERY_ROWS)
        assert probabilities.sum(1) == pytest.approx(1)
        assert (probabilities.argmax(1) == expected).all()


@parametrize_estimators
@pytest.mark.parametrize("class_count", [2, 3])
def test_deserialized_step_matches_estimator(name, class_count):
    source, y, target, y_target = make_problem()
    y, y_target = y % class_count, y_target % class_count  # Two classes are imbalanced, 2:1.
    estimator = fit_estimator(name, source, y, target, y_target)
    arrays = {}
    step_json = json.dumps(serialize_step(estimator.to_step(), arrays))
    loaded_arrays = safetensors.numpy.load(safetensors.numpy.save(arrays))
    step = deserialize_step(json.loads(step_json), loaded_arrays)
    assert estimator.score(target, y_target) > 0.8
    assert (step(QUERY_ROWS).argmax(1) == estimator.predict(QUERY_ROWS)).all()
    if hasattr(estimator, "predict_proba"):
        assert step(QUERY_ROWS) == pytest.approx(estimator.predict_proba(QUERY_ROWS))


@parametrize_estimators
def test_invalid_input_raises_specific_error(name):
    source, y, target, y_target = make_problem()
    estimator = getattr(classification, name)()
    with pytest.raises(NotFittedError):
        estimator.predict(target)
    cases = [
        ((source, y), "needs X_target"),
        ((source, y, target * np.nan), "X_target contains NaN"),
        ((source, y, target[:0]), "0 sample"),
        ((source, y[1:], target), r"y has shape \(89,\), but X has 90 rows"),
        ((source, y, target, y_target[1:]), "y_target has shape"),
        ((source, y, target, y_target - 1), "the label -1, which is not in y"),
    ]
    if estimator.needs_same_features:
        cases.append(((source, y, target[:, 1:], y_target), "X has 8 features, but X_target has 7"))
    if estimator.needs_target_labels:
        cases.append(((source, y, target), "needs at least one target label"))
    for arguments, message in cases:
        with pytest.raises(ValueError, match=message):
            estimator.fit(*arguments)
    with pytest.raises(ValueError, match="has 7 features"):
        estimator.fit(source, y, target, y_target).predict(target[:, 1:])


@parametrize_estimators
def test_degenerate_data_gives_valid_predictions(name):
    source, y, target, y_target = make_problem()
    source[:, 3], target[:, 3:5] = 1, 0  # Constant features.
    few_rows, single_class, duplicate_rows = slice(4), slice(0, 9, 3), [0, 0, 1, 1]
    for rows in few_rows, single_class, duplicate_rows:
        estimator = fit_estimator(name, source[rows], y[rows], target[rows], y_target[rows])
        assert set(estimator.predict(target)) <= set(y[rows])


@parametrize_estimators
def test_sample_weight_is_applied_or_rejected(name):
    source, y, target, y_target = make_problem()
    estimator = getattr(classification, name)()
    partial_labels = np.where(np.arange(len(target)) < 1, y_target, np.nan)
    try:
        estimator.fit(source, y, target, partial_labels, sample_weight=np.where(y == 1, 1e-4, 1))
    except ValueError as error:
        assert "sample_weight" in str(error)
    else:
        assert (estimator.predict(target) == 1).mean() < 0.1


def test_reweighter_accepts_only_classifiers_with_sample_weight():
    source, y, target, y_target = make_problem()
    for classifier in (
        DecisionTreeClassifier(),
        make_pipeline(StandardScaler(), DecisionTreeClassifier()),
    ):
        assert KMM(classifier=classifier).fit(source, y, target).score(target, y_target) > 0.8
    with pytest.raises(ValueError, match="which KNeighborsClassifier does not support"):
        KMM(classifier=KNeighborsClassifier()).fit(source, y, target)


def test_grid_search_classifier_receives_sample_weight():
    source, y, target, _ = make_problem()
    classifier = LogisticRegression(fit_intercept=False)
    search = GridSearchCV(LogisticRegression(), {"fit_intercept": [False]}, cv=2)
    expected = KMM(classifier=classifier).fit(source, y, target).classifier_.coef_
    actual = KMM(classifier=search).fit(source, y, target).classifier_.best_estimator_.coef_
    unweighted = classifier.fit(source, y).coef_
    assert np.allclose(actual, expected)
    assert not np.allclose(actual, unweighted)


def test_pipeline_applies_earlier_steps_to_target():
    source, y, target, _ = make_problem()
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(
            StandardScaler(), SubspaceAlignment(2), transform_input=["X_target"]
        )
        pipeline.fit(source, y, X_target=target)
    assert pipeline[-1].target_map_.mean == pytest.approx(pipeline[0].transform(target).mean(0))


def test_pipeline_trains_later_steps_on_adapted_source():
    source, y, target, y_target = make_problem()
    target[:, 0] += 5
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(SubspaceAlignment(2), LogisticRegression())
        assert pipeline.fit(source, y, X_target=target).score(target, y_target) > 0.9


def test_transform_rejects_invalid_domain_and_feature_count():
    source, y, target, _ = make_problem()
    estimator = SubspaceAlignment(2).fit(source, y, target)
    with pytest.raises(ValueError, match="domain must be 'source' or 'target'"):
        estimator.transform(target, "Target")
    with pytest.raises(ValueError, match="X has 7 features, but the source has 8"):
        estimator.transform(source[:, 1:], "source")


def test_nested_pipeline_receives_sample_weight_with_metadata_routing():
    source, y, target, _ = make_problem()
    estimator = CORAL(classifier=make_pipeline(make_pipeline(DecisionTreeClassifier())))
    with sklearn.config_context(enable_metadata_routing=True):
        estimator.fit(source, y, target, sample_weight=1.0 * (y != 1))
    assert set(estimator.predict(target)) == {0, 2}


def test_missing_labels_are_accepted_only_in_target():
    class FakePandasNA:
        def __eq__(self, other):
            return self

        def __bool__(self):
            raise TypeError

    source, y, target, y_target = make_problem()
    missing_labels = [FakePandasNA()] * (len(target) - LABELLED_COUNT)
    ASVM().fit(source, y, target, [*y_target[:LABELLED_COUNT], *missing_labels])
    with pytest.raises(ValueError, match="y needs a label for every row"):
        CORAL().fit(source, [*map(str, y[1:]), np.nan], target)


def test_reordered_data_frame_columns_are_rejected():
    class FakeDataFrame(np.ndarray):
        columns = "abcdefgh"

    source, y, target, _ = make_problem()
    source, target = source.view(FakeDataFrame), target.view(FakeDataFrame)
    target.columns = "abcdefhg"
    with pytest.raises(ValueError, match="the column 'g' at different indices"):
        CORAL().fit(source, y, target)


def test_row_limit_and_parameter_ranges_are_checked_before_fitting():
    features = np.zeros((20_001, 2))
    with pytest.raises(ValueError, match="at most 20,000 rows per domain, got 20,001"):
        KMM().fit(features, np.zeros(len(features), int), features)
    source, y, target, _ = make_problem()
    with pytest.raises(ValueError, match="n_components must be a positive integer, got 0"):
        JDA(n_components=0).fit(source, y, target)


def test_importing_estimators_does_not_import_torch():
    code = "import sys, vda.classification; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
