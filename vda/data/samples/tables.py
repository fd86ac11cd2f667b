"""Rows of features in a CSV file, with a column of labels and one of names."""

import re
from collections.abc import Sequence
from itertools import compress
from pathlib import Path

import numpy as np

from vda.data.samples.base import LABEL_KEYS, Samples, find_key, require_finite
from vda.data.samples.labels import TARGET_PLACEHOLDER_KEYS, normalize_label
from vda.data.samples.layout import Layout, read_layout
from vda.data.samples.numbers import is_number, parse_numbers
from vda.data.samples.summary_rows import find_computed_summaries, find_titled_summaries
from vda.errors import UserError

LABEL_COLUMNS = LABEL_KEYS[1:5]
NAME_COLUMNS = "sample", "name", "file", "id"  # best first
# What pandas, R and people call a row index that was saved as a column.
_INDEX_COLUMN = re.compile(r"unnamed: \d+(\.\d+)?|\.\.\.\d+|level_\d|#", re.IGNORECASE)
# These are identifiers only if their values are distinct, and not fractional.
_IDENTIFIER_COLUMN = re.compile(
    r"(?i:(.*[-_. ])?(id|uuid|idx|nr|no|path|filename)\.?|index|row|(file|image|sample)[-_ ]?"
    r"(name|path|id|index|number)?)|.*[a-z](ID|Id)"
)
MIN_COUNTER_LENGTH = 20  # a shorter run of consecutive integers may well be a feature

Rows = Sequence[Sequence[str]]


def read_sample_table(path: Path) -> Samples:
    """Return the samples of a table. Their `problems` count what is left out."""
    layout = read_layout(path, (*LABEL_COLUMNS, *NAME_COLUMNS))
    header, lines, rows = layout.header, list(layout.rows), list(layout.rows.values())
    label_index = _find_label_column(path, layout)
    keys = [name.lower() for name in header]
    name_indices = [keys.index(key) for key in NAME_COLUMNS if key in keys]
    labels = _read_labels(layout, label_index)

    title_indices = {0, *name_indices} - {label_index}
    titles = [[cells[index] for index in title_indices if index < len(cells)] for cells in rows]
    summary_lines = {lines[index] for index in find_titled_summaries(titles, labels)}
    is_sample = [line not in summary_lines for line in lines]
    lines, rows = list(compress(lines, is_sample)), list(compress(rows, is_sample))
    labels = list(compress(labels, is_sample))
    if not rows:
        raise UserError(f"{path}: has only summary rows")
    for line, cells in zip(lines, rows, strict=True):
        if len(cells) != len(header):
            raise UserError(f"{path}:{line}: has {len(cells)} fields, and the header {len(header)}")

    others = [index for index in range(len(header)) if index not in (label_index, *name_indices)]
    identifiers = [index for index in others if _is_identifier(header[index], index, rows)]
    unused = [
        index
        for index in others
        if index not in identifiers
        and not (header[index] and any(cells[index].strip() for cells in rows))
    ]
    others = [index for index in others if index not in (*identifiers, *unused)]
    text_columns = {
        header[index]: f"{path}:{lines[0]}: {rows[0][index][:40]!r} in the column "
        f"{header[index]!r} is not a number, and a feature must be one"
        for index in others
        if not any(is_number(cells[index]) or cells[index].lower() == "nan" for cells in rows)
    }
    features = [index for index in others if header[index] not in text_columns]
    if not features:
        raise UserError(next(iter(text_columns.values()), f"{path}: has no column of features"))

    def locate_cell(row: int, column: int) -> str:
        index = features[column]
        return f"{path}:{lines[row]}: {rows[row][index][:40]!r} in the column {header[index]!r}"

    feature_cells = [[cells[index] for index in features] for cells in rows]
    values = parse_numbers(feature_cells, layout.delimiter, locate_cell)
    require_finite(path, values, "line", lines)

    # A saved row index is no better a name than the row's number.
    name_indices += [
        i for i in identifiers if not _is_index(header[i]) or not is_number(rows[0][i])
    ]
    names = [cells[name_indices[0]].strip() if name_indices else "" for cells in rows]
    for index in find_computed_summaries(values, names, labels):
        summary_lines.add(lines.pop(index))
        del rows[index], names[index], labels[index]
        values = np.delete(values, index, 0)
    skipped_columns = [header[i] or f"number {i + 1}" for i in unused]
    return Samples(
        path,
        names if name_indices else [str(row) for row in range(len(rows))],
        labels,
        values,
        problems=[
            *_count_cases("summary rows (totals or averages)", "line", sorted(summary_lines)),
            *_count_cases("title, unit or footer rows", "line", layout.skipped_lines),
            *_count_cases("columns without a name or without values", "column", skipped_columns),
            *_count_cases(
                "identifier columns from the features",
                "column",
                [header[index] for index in identifiers if not _is_index(header[index])],
            ),
        ],
        columns=[header[index] for index in features],
        line_numbers=lines,
        index_columns={
            header[index]: np.array([float(cells[index]) for cells in rows])
            for index in identifiers
            if all(cells[index].strip().isdecimal() for cells in rows)
        },
        text_columns=text_columns,
    )


def _find_label_column(path: Path, layout: Layout) -> int | None:
    header = layout.header
    if not any(any(map(str.isalpha, name)) and not is_number(name) for name in header):
        raise UserError(f"{path}:{layout.header_line}: expected a header that names the columns")
    index = find_key(path, header, LABEL_COLUMNS)
    if index is None and "x" not in map(str.lower, header):  # beside an x, y is a coordinate
        return find_key(path, header, ["y"])
    return index


def _read_labels(layout: Layout, index: int | None) -> list[str]:
    texts = ["" if index is None else "".join(c[index : index + 1]) for c in layout.rows.values()]
    labels = {text: normalize_label(text) for text in set(texts)}
    if layout.quotes_text:
        labels["NA"] = ""
    return [labels[text] for text in texts]


def _is_index(name: str) -> bool:
    return not name or bool(_INDEX_COLUMN.fullmatch(name))


def _is_identifier(name: str, index: int, rows: Rows) -> bool:
    """Return whether the column at `index`, titled `name`, numbers or names the rows."""
    if _is_index(name) and (name or not index):
        return True
    is_named_so = bool(_IDENTIFIER_COLUMN.fullmatch(name))
    if index and not is_named_so:
        return False
    values = [value for cells in rows if (value := cells[index].strip())]
    if len(set(values)) < max(len(values), len(rows) - 1, 1):  # a summary row may have none
        return False
    if is_named_so:
        return not any(is_number(value) and not value.isdecimal() for value in values)
    if all(value[0].isalpha() and value.lower() not in TARGET_PLACEHOLDER_KEYS for value in values):
        return len(values) > 1
    counters = ([*map(str, range(start, start + len(values)))] for start in (0, 1))
    return len(values) >= MIN_COUNTER_LENGTH and values in counters


def _count_cases(kind: str, unit: str, cases: Sequence[object]) -> list[str]:
    return [f"left out {len(cases)} {kind}, such as {unit} {cases[0]}"] if cases else []
