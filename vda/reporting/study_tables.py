"""The results table of a transfer study, as Markdown, CSV and LaTeX."""

import csv
import io
import re
from collections.abc import Mapping
from typing import Any

from vda.data.classes import format_names
from vda.evaluation.comparison import GAIN_DECIMALS

SUPERVISED_HEADING = "With real labels"
METRIC_NAMES_BY_TASK = {"detection": ("AP50", "AP"), "segmentation": ("mIoU",)}
_INTERVAL_SUFFIXES = {"mean": "", "low": "_low", "high": "_high"}  # of CSV columns
_LATEX_ESCAPES = {
    **{character: rf"\{character}" for character in "#$%&_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"},
    **{"[": "{[}", "*": "{*}"},  # either would be an argument of the preceding line break
}


def get_metric_names(metrics: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the test metrics of the study with `metrics`. Gains are measured in the first."""
    return METRIC_NAMES_BY_TASK[metrics.get("task", "detection")]


def build_study_table(metrics: Mapping[str, Any]) -> list[list[str]]:
    """Return the cells of the results table for `metrics`, the content of metrics.json.

    The first line is the header. A line with the single cell SUPERVISED_HEADING precedes the
    rows that were trained with real labels. Without a test set, its columns are omitted.
    """
    names = get_metric_names(metrics)
    test_columns = (
        [*names, f"{names[0]} gain", "Gap closed, %", "Verdict"] if metrics["test"] else []
    )
    lines = [["", *test_columns, "Label-free score", "Minutes"]]
    for name, row in metrics["rows"].items():
        if row["kind"] in ("real labels", "oracle") and [SUPERVISED_HEADING] not in lines:
            lines.append([SUPERVISED_HEADING])
        title = name
        if row.get("collapsed"):
            title += f" (collapsed in {row['collapsed']} runs)"
        if row.get("skipped_classes"):
            title += " (skipped)" if row["skipped"] else " (partly skipped)"
        cells = [title]
        if test_columns:
            gap_closed = row.get("gap_closed") if row["kind"] != "oracle" else None
            cells += [
                *(_format_interval(row[metric_name]) for metric_name in names),
                _format_interval(row.get("gain"), f"+z.{GAIN_DECIMALS}f"),
                _format_interval(gap_closed, "z.0f"),
                row.get("verdict", ""),
            ]
        label_free_score = f"{row['label_free']['mean']:.1f}" if row["label_free"] else ""
        lines.append([*cells, label_free_score, f"{row['minutes']:.1f}"])
    return lines


def build_study_notes(metrics: Mapping[str, Any]) -> list[str]:
    """Return the sentences under the results table for `metrics`, the content of metrics.json."""
    names = get_metric_names(metrics)
    seed_note = f"Seeds: {', '.join(map(str, metrics['seeds']))}."
    if test := metrics["test"]:
        resampled = f"the {test['images']} test images"
        if len(metrics["seeds"]) > 1:
            resampled += " and the seeds"
        notes = [f"{seed_note} Parentheses give 95% bootstrap intervals over {resampled}."]
        if len(metrics["seeds"]) == 1:
            notes.append("With one seed, they omit the variation between training runs.")
    else:
        notes = [f"{seed_note} {names[-1]} is unavailable: DATASETS.TEST has no labelled images."]
    for name, row in metrics["rows"].items():
        if skipped_classes := row.get("skipped_classes"):
            notes.append(
                f"{name} was skipped for {format_names(skipped_classes)} in at least one run, "
                "which had too few boxes to refit the classifier."
            )
    if ranking := metrics["label_free_ranking"]:
        notes.append(
            "The label-free score measures the agreement of predictions, not accuracy. "
            f"Its ranking is: {', '.join(ranking)}."
        )
    else:
        notes.append(
            "The label-free score is unavailable: no model detects an object in the target images."
        )
    if agreement := metrics["rank_agreement"]:
        notes.append(
            f"Its rank correlation with {names[0]} is {agreement['spearman']} over "
            f"{agreement['runs']} runs, and its top-ranked model is {agreement['regret']:.1f} "
            f"{names[0]} below the best."
        )
    return notes


def format_study_markdown(metrics: Mapping[str, Any]) -> str:
    """Return table.md, the results table and its notes, for the `metrics` of metrics.json."""
    header, *rows = ([*map(_escape_markdown, line)] for line in build_study_table(metrics))
    table = [header, ["---"] * len(header)]
    for row in rows:
        is_heading = len(row) == 1
        table.append([f"**{row[0]}**", *[""] * (len(header) - 1)] if is_heading else row)
    lines = [f"| {' | '.join(row)} |" for row in table]
    return "\n".join([*lines, "", *map(_escape_markdown, build_study_notes(metrics)), ""])


def format_study_csv(metrics: Mapping[str, Any]) -> str:
    """Return table.csv for the `metrics` of metrics.json, with one number in each cell."""
    interval_names = [*get_metric_names(metrics), "gain", "gap_closed"] if metrics["test"] else []
    records = []
    for name, row in metrics["rows"].items():
        # A spreadsheet would evaluate a name that starts like a formula.
        record = {"row": re.sub(r"^(?=\s*[=+@-]|[\t\r])", "'", name), "kind": row["kind"]}
        for interval_name in interval_names:
            interval = row.get(interval_name) or {}
            for key, suffix in _INTERVAL_SUFFIXES.items():
                record[interval_name + suffix] = interval.get(key)
        if metrics["test"]:
            record["verdict"] = row.get("verdict")
        label_free_score = row["label_free"] and row["label_free"]["mean"]
        records.append(record | {"label_free": label_free_score, "minutes": row["minutes"]})
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def format_study_latex(metrics: Mapping[str, Any]) -> str:
    """Return table.tex, a tabular for the booktabs package, for the `metrics` of metrics.json."""
    header, *rows = ([*map(_escape_latex, line)] for line in build_study_table(metrics))
    lines = [f"% {' '.join(note.split())}" for note in build_study_notes(metrics)]
    lines += [rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}", r"\toprule"]
    lines += [" & ".join(header) + r" \\", r"\midrule"]
    for row in rows:
        if len(row) == 1:
            lines += [r"\midrule", rf"\multicolumn{{{len(header)}}}{{l}}{{\emph{{{row[0]}}}}} \\"]
        else:
            lines.append(" & ".join(row) + r" \\")
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def _escape_latex(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(character, character) for character in " ".join(text.split()))


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.split()))


def _format_interval(interval: Mapping[str, float] | None, format_spec: str = ".1f") -> str:
    if not interval:
        return ""
    mean, low, high = (format(interval[key], format_spec) for key in ("mean", "low", "high"))
    return f"{mean} ({low} to {high})"
