"""Validation and canonical ordering of the shallow estimators' parameters and inputs."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vda.classification.shallow.steps import IndexArray
from vda.core.subspaces import FeatureMatrix

# A parameter name has the same meaning in every estimator, so ranges are checked by name.
POSITIVE_PARAMETERS = (
    "regularization",
    "gamma",
    "C",
    "C_target",
    "max_weight",
    "target_weight",
    "budget",
)
NON_NEGATIVE_PARAMETERS = "matching", "smoothness", "sharpness", "sparsity"
FRACTION_PARAMETERS = "noise", "alpha"


def check_parameters(estimator_name: str, parameters: Mapping[str, Any]) -> None:
    """Raise ValueError, naming `estimator_name`, if a value in `parameters` is out of range."""
    for name, value in parameters.items():
        if name == "gamma" and value is None:
            continue
        is_number = isinstance(value, Real) and value is not True and np.isfinite(float(value))
        is_positive = is_number and value > 0
        if name.startswith("n_") and not (is_positive and isinstance(value, Integral)):
            expected = "a positive integer"
        elif name in POSITIVE_PARAMETERS and not is_positive:
            expected = "a positive number"
        elif name in NON_NEGATIVE_PARAMETERS and not (is_number and value >= 0):
            expected = "a non-negative number"
        elif name in FRACTION_PARAMETERS and not (is_number and 0 <= value < 1):
            expected = "in the range [0, 1)"
        elif name == "kernel" and value not in ("linear", "rbf"):
            expected = "'linear' or 'rbf'"
        elif name == "normalize" and value not in (True, False):
            expected = "true or false"
        else:
            continue
        raise ValueError(f"{estimator_name}: {name} must be {expected}, got {value!r}")


def check_column(values: ArrayLike, row_count: int, name: str, table_name: str) -> NDArray[Any]:
    """Return `values` as a (`row_count`,) array. `name` and `table_name` are for the error."""
    column = np.asarray(values)
    if column.shape not in ((row_count,), (row_count, 1)):
        raise ValueError(f"{name} has shape {column.shape}, but {table_name} has {row_count} rows")
    return column.ravel()


def make_label_mask(labels: NDArray[Any]) -> NDArray[np.bool_]:
    """Return an (N,) mask that is false where `labels` holds None, NaN or pandas's NA."""
    # NaN == NaN is False, and NA == NA is NA, which cannot be converted to bool.
    comparisons = (label is not None and label == label for label in labels.tolist())
    return np.array([result is True or result is np.True_ for result in comparisons], bool)


def find_reordered_columns(first: Sequence[str], second: Sequence[str]) -> list[str]:
    """Return the column names that are in both `first` and `second`, at different indices."""
    common_names = set(first) & set(second)
    return [
        first_name
        for first_name, second_name in zip_longest(first, second)
        if first_name != second_name and first_name in common_names
    ]


def compute_canonical_order(features: FeatureMatrix, *columns: NDArray[Any] | None) -> IndexArray:
    """Return the (N,) indices that sort the rows of `features` (N, D) by their bytes.

    Equal rows are sorted by `columns`, which are (N,) or None. In this order, neither ties nor
    subsampling can depend on the caller's row order.
    """
    order = np.lexsort([column for column in columns if column is not None])
    row_dtype = f"V{features.itemsize * features.shape[1]}"
    row_bytes = np.ascontiguousarray(features).view(row_dtype).ravel()
    return order[np.argsort(row_bytes[order], kind="stable")]
