"""Recognising a table's totals and averages, which are not samples."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from vda.core.subsampling import subsample_uniformly
from vda.data.samples.labels import PLACEHOLDER_KEYS

# As spreadsheets, pandas and R title such rows, in their most common languages.
_TOTAL = re.compile(
    r"(.*\s)?(sub-?)?totals?( general| général| result)?|sum|summe|gesamt(summe|ergebnis)?|totale"
    r"|totaal|somme|итого|合计|总计|合計|総計|합계"
)
_STATISTIC = re.compile(
    r"average|avg|mean|median|std|stdev|std\.? dev|standard deviation|variance|count|minimum"
    r"|maximum|mittelwert|durchschnitt|moyenne|promedio|gemiddelde|平均值?"
)
_EXTREMA = {"min", "max"}  # which are also given names
# Fewer rows or values add up to another row by chance.
MIN_SUMMED_ROW_COUNT, MIN_SUMMED_VALUE_COUNT = 3, 8
PRECISION_ROW_COUNT, MAX_DECIMALS = 100, 6  # to infer how many decimals a column is rounded to
RELATIVE_TOLERANCE = 1e-3  # for a summary that is shown with fewer digits than its rows


def find_titled_summaries(titles: Sequence[Sequence[str]], labels: Sequence[str]) -> list[int]:
    """Return the indices of the rows that a title marks as a summary.

    Args:
        titles: For each row, the cells other than the label that may hold a title.
        labels: Each row's label. A row that shares its label with others is a sample.
    """
    label_counts, indices, extrema = Counter(labels), [], []
    for index, (cells, label) in enumerate(zip(titles, labels, strict=True)):
        label_key = _normalize_title(label)
        if _is_class(label, label_counts[label]):
            continue
        keys = [*map(_normalize_title, cells)]
        has_title = any(_TOTAL.fullmatch(key) or _STATISTIC.fullmatch(key) for key in keys)
        if has_title or (_TOTAL.fullmatch(label_key) and len(label_counts) < len(labels)):
            indices.append(index)
        elif _EXTREMA.intersection(keys):
            extrema.append(index)
    # Min and Max count next to another summary, or to each other.
    neighbours = {*indices, *extrema}
    return sorted(indices + [i for i in extrema if neighbours & {i - 1, i + 1}])


def find_computed_summaries(
    rows: NDArray[np.float64], names: Sequence[str], labels: Sequence[str]
) -> list[int]:
    """Return the index of a first or last row that is the sum or the mean of the other `rows`.

    Args:
        rows: (N, D) features.
        names: Each row's name, or "" throughout if the table has none.
        labels: Each row's label. A row that shares its label with others is a sample.
    """
    if len(rows) <= MIN_SUMMED_ROW_COUNT:
        return []
    # Cells are rounded to their column's last decimal, and a sum is of the unrounded values.
    sample, decimals = subsample_uniformly(rows, PRECISION_ROW_COUNT), np.zeros(rows.shape[1])
    for count in range(MAX_DECIMALS):
        decimals += (sample.round(count) != sample).any(0)
    rounding_error = 0.5 * 10.0**-decimals
    sum_error = rounding_error * len(rows) ** 0.5 * (decimals > 0)
    for index, others in (len(rows) - 1, rows[:-1]), (0, rows[1:]):
        if _is_class(labels[index], labels.count(labels[index])):
            continue
        row = rows[index]
        tolerance = RELATIVE_TOLERANCE * np.abs(row)
        is_outside = ((row > others.max(0)) | (row < others.min(0))).any()
        is_sum = (np.abs(row - others.sum(0)) <= tolerance + sum_error).all()
        if is_outside and is_sum and others.size >= MIN_SUMMED_VALUE_COUNT:
            return [index]
        # A sample may lie at the mean, so such a row must also stand out by its name or label.
        is_marked = _STATISTIC.fullmatch(_normalize_title(labels[index])) or any(
            not column[index] and column.count("") == 1 for column in (names, labels)
        )
        if is_marked and (np.abs(row - others.mean(0)) <= tolerance + 2 * rounding_error).all():
            return [index]
    return []


def _is_class(label: str, count: int) -> bool:
    return count > 1 and _normalize_title(label) not in ("", "subtotal", *PLACEHOLDER_KEYS)


def _normalize_title(cell: str) -> str:
    return cell.strip(" :.*").casefold()
