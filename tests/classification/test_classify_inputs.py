"""How `vda classify` reads its inputs, reports their problems, and avoids overwriting them."""

import numpy as np
import pytest

from tests.helpers.layouts import write_image
from vda.classification.classify import classify, predict
from vda.data.formats import TEST_SPLITS, TRAINING_SPLITS
from vda.data.samples import read_samples
from vda.errors import UserError


def write_images(directory, *names):
    for index, name in enumerate(names):
        write_image(directory / name, np.full((16, 16, 3), 20 * index, np.uint8))


def write_table(file, seed, row_count=12):
    labels = np.arange(row_count) % 2
    features = np.random.default_rng(seed).normal(4 * labels[:, None], 1, (row_count, 2))
    file.parent.mkdir(exist_ok=True)
    np.savetxt(file, np.c_[features, labels], delimiter=",", header="a,b,label")
    return file


@pytest.mark.parametrize("layout", ["{split}/{label}", "{label}/{split}", "data/{split}/{label}"])
def test_split_directories_are_selected_and_not_read_as_classes(tmp_path, layout):
    for split in "train", "Validation", "test":
        names = [layout.format(split=split, label=label) for label in ("bus", "train")]
        write_images(tmp_path, *(f"{name}/{split}.png" for name in names))
    for name, splits, expected in (
        (tmp_path, TRAINING_SPLITS, "train.png"),
        (tmp_path, TEST_SPLITS, "Validation.png"),
        (f"{tmp_path}?split=test", TRAINING_SPLITS, "test.png"),
    ):
        samples = read_samples(name, splits=splits)
        assert samples.labels == ["bus", "train"]
        assert {name.rpartition("/")[2] for name in samples.names} == {expected}
        assert samples.problems[0].startswith("left out 4 images of other splits")
    with pytest.raises(UserError, match=r"add \?split="):
        read_samples(tmp_path)


@pytest.mark.parametrize("classes", [["bus", "train"], ["invalid", "valid"], ["EU", "NA"]])
def test_class_name_may_resemble_split_name(tmp_path, classes):
    write_images(tmp_path, *(f"{name}/0.png" for name in classes))
    assert read_samples(tmp_path, splits=TRAINING_SPLITS).labels == classes


def test_unreadable_and_unsupported_files_are_counted(tmp_path):
    write_images(tmp_path, "a/0.png", "a/1.png", "b/2.png")
    (tmp_path / "a/1.png").write_bytes((tmp_path / "a/1.png").read_bytes()[:-25])
    (tmp_path / "b/3.heic").write_bytes(b"")
    samples = read_samples(tmp_path)
    assert (samples.names, samples.labels) == (["a/0.png", "b/2.png"], ["a", "b"])
    assert "3.heic" in samples.problems[0]
    assert "1 of 3 images" in samples.problems[1]


def test_pickled_arrays_are_rejected(tmp_path):
    np.savez(tmp_path / "objects.npz", X=np.array([[print]]))
    with pytest.raises(UserError, match=r"objects\.npz: cannot read"):
        read_samples(tmp_path / "objects.npz")


def test_decimal_commas_are_parsed_and_mixed_marks_are_rejected(tmp_path):
    (tmp_path / "a.csv").write_text("sep=;\r\nid;a;label\r\n1.jpg;1,5;cat\r\n2.jpg;-2;dog\r\n")
    assert read_samples(tmp_path / "a.csv").rows.tolist() == [[1.5], [-2]]
    (tmp_path / "b.csv").write_text("a;label\n1,000;cat\n2.5;dog\n")
    with pytest.raises(UserError, match=r"b\.csv:3: '2\.5' in the column 'a' is not a number"):
        read_samples(tmp_path / "b.csv")


def test_overlapping_inputs_and_skipped_rows_are_reported(tmp_path):
    source, target = write_table(tmp_path / "s.csv", 0), write_table(tmp_path / "t.csv", 1)
    assert classify(source, target, "none", tmp_path / "disjoint")["data_problems"] == []
    target.write_text(f"{target.read_text()}Total,9,\n")
    labelled = write_table(tmp_path / "labelled.csv", 1, row_count=4)
    problems = classify(source, target, "none", tmp_path / "out", labelled)["data_problems"]
    assert "left out 1 summary rows" in problems[0]
    assert problems[1].startswith("--labelled and --target overlap: 4 of the latter's 12")
    assert "--target overlap" in (tmp_path / "out/report.html").read_text()


def test_overwrite_replaces_only_earlier_results(tmp_path):
    output = tmp_path / "out"
    source, target = write_table(output / "s.csv", 0), write_table(output / "predictions.csv", 1)
    content = target.read_bytes()
    with pytest.raises(UserError, match="its own input"):
        classify(source, target, "none", output, overwrite=True)
    with pytest.raises(UserError, match="no record of writing it"):
        classify(source, source, "none", output, overwrite=True)
    assert target.read_bytes() == content

    target = target.rename(output / "t.csv")
    for directory in output, tmp_path / "other":
        classify(source, target, "none", directory)
    with pytest.raises(UserError, match="its own input"):
        predict(tmp_path / "other", output / "predictions.csv", output, overwrite=True)
    predict(tmp_path / "other", target, output, overwrite=True)
    assert source.exists() and target.exists()
    assert not (output / "model").exists()
