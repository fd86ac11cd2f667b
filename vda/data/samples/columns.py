"""Matching a table's columns to those of another table or of a saved model."""

import logging
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from vda.data.classes import format_names, normalize_class_name
from vda.data.samples.base import Samples
from vda.errors import UserError

log = logging.getLogger(__name__)

MAX_LISTED_COLUMNS = 10  # in a warning


def has_columns(samples: Samples, columns: Sequence[str]) -> bool:
    """Return whether `samples` has a feature column of each name in `columns`."""
    return set(_compute_keys(columns)) <= set(_compute_keys(samples.columns))


def select_columns(samples: Samples, columns: Sequence[str]) -> NDArray[np.float64]:
    """Return the (N, len(columns)) features of `samples`, matched by name or else by position.

    Without names on either side, the rows are returned as they are.

    Raises:
        UserError: If a column is missing or holds text, or positions contradict the names.
    """
    assert samples.rows is not None
    if not samples.columns or not columns:
        _report_unused(samples, [])
        return samples.rows
    names = [*samples.columns, *samples.index_columns]
    actual, expected = list(names), list(columns)
    if not set(expected) <= set(actual):
        actual, expected = _compute_keys(names), _compute_keys(columns)
    if actual[: len(samples.columns)] == expected:
        _report_unused(samples, [])
        return samples.rows
    index_by_key = {key: index for index, key in enumerate(actual)}
    missing = [name for name, key in zip(columns, expected, strict=True) if key not in index_by_key]
    if not missing:
        if len(index_by_key) < len(actual) or len(set(expected)) < len(expected):
            raise UserError(f"{samples.source}: its columns are ambiguous, since a name repeats")
        indices = [index_by_key[key] for key in expected]
        unused = sorted(set(range(len(samples.columns))) - set(indices))
        _report_unused(samples, [names[index] for index in unused])
        return np.column_stack([samples.rows, *samples.index_columns.values()])[:, indices]
    for name, error in samples.text_columns.items():
        if normalize_class_name(name) in _compute_keys(missing):
            raise UserError(error)
    is_displaced = any(index_by_key.get(key, i) != i for i, key in enumerate(expected))
    if is_displaced or len(samples.columns) != len(columns):
        raise UserError(
            f"{samples.source}: its columns do not match those of the training data, since only "
            f"one of them has {missing[0]!r}"
        )
    log.warning(
        "%s: has the unknown column %r, so columns are matched by position, and not by name",
        samples.source,
        next(name for name, key in zip(names, actual, strict=True) if key not in expected),
    )
    _report_unused(samples, [])
    return samples.rows


def _report_unused(samples: Samples, names: Sequence[str]) -> None:
    if unused := [*names, *samples.text_columns]:
        log.warning(
            "%s: left out %d columns that are no features of the training data: %s",
            *(samples.source, len(unused), format_names(unused[:MAX_LISTED_COLUMNS])),
        )


def _compute_keys(names: Sequence[str]) -> list[str]:
    return [*map(normalize_class_name, names)]
