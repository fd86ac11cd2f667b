"""The table and the HTML report of a transfer study."""

import csv
import io

import numpy as np

from vda.data.dataset import DatasetBuilder
from vda.evaluation.comparison import compare_runs
from vda.reporting.study_report import write_study_report
from vda.reporting.study_tables import format_study_csv, format_study_latex, format_study_markdown

ROW_DEFAULTS = {"kind": "method", "collapsed": 0, "label_free": None, "minutes": 1}
STUDY_DEFAULTS = {"seeds": [0], "label_free_ranking": [], "rank_agreement": None}


def build_single_box_dataset(score):
    builder = DatasetBuilder("test")
    builder.add_box(builder.add_image("1.jpg", (64, 64)), "car", (0, 0, 20, 20), score=score)
    return builder.build()


def test_table_avoids_negative_zero_and_marks_skipped_method():
    ap, gain = {"mean": 50, "low": 40, "high": 60}, {"mean": -0.4, "low": -0.9, "high": -0.03}
    row = ROW_DEFAULTS | {"AP50": ap, "AP": ap, "gain": gain}
    row |= {"skipped": True, "skipped_classes": ["car"]}
    metrics = STUDY_DEFAULTS | {"test": {"images": 9}, "rows": {"subspace": row}}
    text = format_study_markdown(metrics)
    assert "-0.4 (-0.9 to +0.0)" in text and "| subspace (skipped) |" in text
    assert "subspace was skipped for 'car'" in text and "With one seed" in text


def test_report_displays_standard_error_type_names(tmp_path):
    ground_truth, detections = build_single_box_dataset(np.nan), build_single_box_dataset(0.9)
    rows = compare_runs(ground_truth, {"baseline": [detections]}, ["car"], "baseline", "oracle")
    rows["baseline"] |= ROW_DEFAULTS | {"runtime": "cpu"}
    metrics = STUDY_DEFAULTS | {"test": {"name": "test", "images": 1}, "rows": rows}
    features, images = {"baseline": [np.eye(3)] * 2}, {"baseline": [np.zeros((8, 8, 3), np.uint8)]}
    write_study_report(tmp_path / "report.html", metrics, features, images, "")
    expected = (
        "<th>true positive<th>missed<th>duplicate<th>classification<th>localization<th>background"
    )
    assert expected in (tmp_path / "report.html").read_text()


def test_csv_and_latex_keep_row_names_as_text():
    name = "=1+1, 50% \\input{a_b}"
    row = ROW_DEFAULTS | {"mIoU": {"mean": 50.25, "low": 40, "high": 60}}
    metrics = STUDY_DEFAULTS | {"task": "segmentation", "test": {"images": 9}, "rows": {name: row}}
    [record] = csv.DictReader(io.StringIO(format_study_csv(metrics)))
    assert (record["row"], record["mIoU"], record["mIoU_low"]) == (f"'{name}", "50.25", "40")
    expected = r"=1+1, 50\% \textbackslash{}input\{a\_b\} & 50.2 (40.0 to 60.0) &"
    assert expected in format_study_latex(metrics)
