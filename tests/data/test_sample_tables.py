"""Tables and arrays of samples, as spreadsheets, pandas, R and MATLAB save them."""

import numpy as np
import pytest
from scipy.io import savemat

from vda.classification.results import compute_accuracy_metrics
from vda.data.samples import read_samples
from vda.data.samples.columns import select_columns
from vda.data.samples.labels import match_labels, unify_labels
from vda.errors import UserError

HEADER = "name,a,b,label"
BODY = ["p,1200.5,2,cat", "q,-30,4,dog", "r,14.25,9,cat", "s,815.25,1,dog"]
ROWS = [[1200.5, 2], [-30, 4], [14.25, 9], [815.25, 1]]
LABELS = ["cat", "dog"] * 2


@pytest.fixture
def read_lines(tmp_path):
    def read(*lines):
        (tmp_path / "t.csv").write_text("\r\n".join([*lines, ""]), "utf-8", newline="")
        return read_samples(tmp_path / "t.csv")

    return read


@pytest.mark.parametrize(
    ("lines", "count"),
    [
        ([HEADER, *BODY, "Total,2000,16,"], 1),
        ([HEADER, *BODY, "Grand Total,2000,,", "Average,500,4,", "Max,1200.5,9,"], 3),
        ([HEADER, *BODY[:2], "Subtotal,1170.5,6,", *BODY[2:]], 1),
        ([HEADER, *BODY, ",2000,16,Total"], 1),
        ([HEADER, *BODY, ",500,4,Average"], 1),
        ([HEADER, *BODY, "Yhteensä,2000,16,"], 1),
        ([HEADER, ",2000,16,", *BODY], 1),
        ([HEADER, *BODY, ",500,4,"], 1),
        (["Results; May 2024,,,", "", HEADER, *BODY], 1),
        (["Exported,2024-05-01", "Rows,4", HEADER, *BODY], 2),
        (["info,size,size,result", HEADER, *BODY], 1),
        ([HEADER, ",mm,kg,", *BODY], 1),
        ([HEADER, *BODY, "", "Source:,the laboratory", "(4 rows)"], 2),
        ([HEADER, *BODY[:2], HEADER, *BODY[2:]], 1),
    ],
)
def test_rows_that_are_not_samples_are_left_out_and_counted(read_lines, lines, count):
    samples = read_lines(*lines)
    assert (samples.rows.tolist(), samples.labels, samples.names) == (ROWS, LABELS, [*"pqrs"])
    assert [problem.split()[:3] for problem in samples.problems] == [["left", "out", str(count)]]


def test_samples_that_resemble_summaries_are_not_dropped(read_lines):
    lines = "Max,1,2,", "Total,2,2,good", "q,1,3,good", "r,7,1,average"
    assert read_lines(HEADER, *lines).names == ["Max", "Total", "q", "r"]
    assert len(read_lines("a,b", "1,1", "3,3", "2,2", "2,2")) == 4


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["a;b", "1.016;2,5"], [1016, 2.5]),
        (["a;b", "1.016;2.5"], [1.016, 2.5]),
        (["a;b", "1.016;1.200.300"], [1016, 1200300]),
        (["a;b", "1,016;1,200.5"], [1016, 1200.5]),
        (["a;b", "1,016;7"], [1.016, 7]),
        (["a;b", "1\u202f016,5;\u22122"], [1016.5, -2]),
        (["a;b", "1'016.5;3 €"], [1016.5, 3]),
        (["a\tb", "1.016\t7"], [1.016, 7]),
        (["a\tb", "1,5\t7"], [1.5, 7]),
        (["a,b", '"1,016",2.5'], [1016, 2.5]),
        (["a,b", '"1,016","2,5"'], [1.016, 2.5]),
        (["a,b", '12.5%,"($1,016.25)"'], [0.125, -1016.25]),
        (["sep=|", "a|b", "1|2"], [1, 2]),
        (["a,b", "1,2,"], [1, 2]),
    ],
)
def test_formatted_numbers_are_read_if_the_file_settles_them(read_lines, lines, expected):
    assert read_lines(*lines).rows.tolist() == [expected]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["a;b", "980;7", "1.016;8"], r":3: '1\.016' in the column 'a' is ambiguous"),
        (["a\tb", "980\t7", "1.016\t8"], r":3: '1\.016' in the column 'a' is ambiguous"),
        (["a,b", '"1,016",7'], ":2: '1,016' in the column 'a' is ambiguous"),
        (["a;b", "1,5;7", "2.5;8"], r":3: '2\.5' .* decimal mark"),
        (["a,b", "$1,7", "€2,8"], ":3: '€2' .* another unit"),
        (["a,label", '1,"cat', "2,dog"], ":2: .* quotes"),
        ([HEADER, "o,n/a,n/a,cat", *BODY], ":2: 'n/a' in the column 'a' is not a number"),
    ],
)
def test_ambiguous_cells_are_refused_by_line_and_value(read_lines, lines, message):
    with pytest.raises(UserError, match=rf"t\.csv{message}"):
        read_lines(*lines)


@pytest.mark.parametrize("name", ["", "Unnamed: 0", "index", "sample_id", "PatientID", "frame"])
def test_an_index_column_is_no_feature(read_lines, name):
    samples = read_lines(f"{name},a,sensor_id", *(f"{i},{i % 3}.5,{i % 2}" for i in range(20)))
    assert samples.columns == ["a", "sensor_id"]
    # A model of format version 1 may have been trained on it.
    assert select_columns(samples, [name, "a"])[4].tolist() == [4, 1.5]


def test_columns_are_matched_by_name(read_lines):
    samples = read_lines("B,comment,extra,A", "1,fine,5,2", "3,good,6,4")
    assert select_columns(samples, ["a", "b"]).tolist() == [[2, 1], [4, 3]]
    with pytest.raises(UserError, match="only one of them has 'c'"):
        select_columns(samples, ["a", "b", "c"])
    with pytest.raises(UserError, match=":2: 'fine' in the column 'comment' is not a number"):
        select_columns(samples, ["a", "comment"])


@pytest.mark.parametrize("missing", ["NA", "N/A", "#N/A", "NULL", "nan", "None", "-1", "?"])
def test_a_missing_target_label_is_not_scored(read_lines, missing):
    samples = read_lines("a,label", "1,Cat", f"2,{missing}", f"3,{missing}", "4, dog")
    scores = compute_accuracy_metrics(samples, np.array([0, 0, 0, 1]), ["cat", "dog"])
    assert (scores["accuracy"], scores["labelled"], scores["unknown_labels"]) == (100, 2, [])


def test_labels_take_the_sources_spelling():
    labels = ["1.0", "01", "2.000000000000000000e+00", "NA", "a", "A", "-1"]
    expected = ["1", "1", "2", "NA", "a", "A", "-1"]
    assert match_labels(labels, ["1", "2", "NA", "A", "a", "-1"]) == expected


def test_a_sources_placeholder_is_a_class_only_if_it_resembles_the_others(read_lines):
    def read_classes(labels, header="a,label"):
        samples = read_lines(header, *(f"1,{label}" for label in labels))
        return sorted(set(unify_labels([samples])[0].labels))

    assert read_classes(["EU"] * 9 + ["NA"]) == ["EU", "NA"]
    assert read_classes(["1"] * 9 + ["-1"]) == ["-1", "1"]
    assert read_classes(["cat", "cat", "Cat", "a", "A"]) == ["A", "a", "cat"]
    for labels in ["NA", *["cat", "dog"] * 9], ["NA", "1", "2"], ["-1", *"012" * 9]:
        with pytest.raises(UserError, match=r"t\.csv:2: .* marks a missing label"):
            read_classes(labels)
    with pytest.raises(UserError, match=r"t\.csv:3: sample 1 has no label"):
        read_classes(['"EU"', "NA"], '"a","label"')


@pytest.mark.parametrize(
    ("convert", "tolerance"),
    [
        (lambda pixels: pixels.astype(np.int64), 0),
        (lambda pixels: pixels / 255, 0),
        (lambda pixels: pixels.astype(np.uint16) * 257, 0),
        (lambda pixels: pixels.astype(np.uint16) + 7000, 1),
        (lambda pixels: pixels / 127.5 - 1, 1),
        (lambda pixels: pixels.transpose(0, 3, 1, 2), 0),
    ],
)
def test_image_arrays_keep_their_contrast(tmp_path, convert, tolerance):
    pixels = np.random.default_rng(0).integers(256, size=(5, 16, 12, 3), dtype=np.uint8)
    np.savez(tmp_path / "a.npz", images=convert(pixels))
    images = read_samples(tmp_path / "a.npz").images
    assert images.dtype == np.uint8 and np.abs(images - pixels.astype(int)).max() <= tolerance


def test_matlab_arrays_may_have_their_samples_last(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(4, 8, 6, 3), dtype=np.uint8)
    savemat(tmp_path / "a.mat", {"X": np.moveaxis(pixels, 0, -1), "y": [1, np.nan, 2, 1]})
    samples = read_samples(tmp_path / "a.mat")
    assert (samples.images == pixels).all() and samples.labels == ["1", "", "2", "1"]
