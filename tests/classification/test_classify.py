"""`vda classify`, from input files to predictions, saved model and report."""

import csv
import json
import shutil
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.io import savemat

from tests.classification.datasets import CLEAN_IMAGES, LABELS, SAMPLE_COUNT, SOURCE, TARGET
from tests.helpers.layouts import write_image
from vda.classification.classify import classify
from vda.classification.deep.network import Backbone
from vda.classification.saved import load_classifier
from vda.classification.shallow.base import Adapter
from vda.classification.shallow.names import METHODS
from vda.classification.shallow.saved import FeatureExtraction
from vda.cli import main
from vda.errors import UserError


@pytest.fixture
def disabled_plot(monkeypatch):
    monkeypatch.setattr("vda.classification.results.plot_embeddings", lambda *_: None)


def read_predictions(run_directory):
    with (run_directory / "predictions.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def run_cli(*arguments):
    """Return the exit code of the command: 0, or its error message."""
    with pytest.raises(SystemExit) as exit_info:
        main([*map(str, arguments)])
    return exit_info.value.code


@pytest.mark.usefixtures("disabled_plot")
def test_reloaded_shallow_models_reproduce_predictions(
    data_directory, source_path, target_path, tmp_path
):
    for method, estimator_type in METHODS.items():
        labelled = data_directory / "labelled.npz" if estimator_type.needs_target_labels else ""
        metrics = classify(source_path, target_path, method, tmp_path / method, labelled)
        expected = [row["label"] for row in read_predictions(tmp_path / method)]
        assert load_classifier(tmp_path / method).predict(target_path) == expected
        assert (metrics["test"][str(target_path)]["accuracy"] > 90) == (method != "none")


def test_saved_linear_model_contains_no_samples(source_path, target_path, tmp_path):
    classify(source_path, target_path, "coral", tmp_path)
    arrays = load_file(tmp_path / "model/classifier.safetensors").values()
    assert max(max(array.shape) for array in arrays) == SOURCE.shape[1]


def test_predictions_are_independent_of_file_format_and_target_labels(
    source_path, target_path, tmp_path
):
    source_mat, source_csv, target_csv = (tmp_path / name for name in ("s.mat", "s é.CSV", "t.csv"))
    savemat(source_mat, {"fts": SOURCE, "labels": LABELS[:, None].astype(float)})
    source_lines = [
        f"{label}, {','.join(map(str, row))}" for label, row in zip(LABELS, SOURCE, strict=True)
    ]
    source_csv.write_text("\n".join(["Label,a,b,c,d,e", *source_lines]))
    # No labels, reversed columns, a byte-order mark, semicolons, CRLF and trailing blank lines.
    target_lines = [";".join(map(str, row[::-1])) for row in TARGET]
    target_csv.write_bytes("\r\n".join(["\ufeffe;d;c;b;a", *target_lines, "", ""]).encode())

    predictions = {}
    for name, source, target in (
        ("npz", source_path, target_path),
        ("mat", source_mat, target_path),
        ("csv", source_csv, target_csv),
    ):
        output = tmp_path / name
        assert run_cli("classify", "--source", source, "--target", target, "--output", output) == 0
        predictions[name] = read_predictions(output)
    assert predictions["npz"] == predictions["mat"] == predictions["csv"]
    assert "Accuracy is unavailable" in (tmp_path / "csv/report.html").read_text()


def test_auto_adapts_only_under_domain_shift(source_path, target_path, tmp_path):
    assert classify(source_path, target_path, "auto", tmp_path / "shifted")["method"] != "none"
    assert classify(source_path, source_path, "auto", tmp_path / "unshifted")["method"] == "none"


def test_auto_avoids_alignment_under_label_shift(source_path, tmp_path):
    keep_mask = (LABELS == 0) | (np.arange(SAMPLE_COUNT) < 9)
    target = tmp_path / "imbalanced.npz"
    np.savez(target, X=SOURCE[keep_mask] + 0.1, y=LABELS[keep_mask])
    auto_accuracy, coral_accuracy = (
        classify(source_path, target, method, tmp_path / method)["test"][str(target)]["accuracy"]
        for method in ("auto", "coral")
    )
    assert auto_accuracy == 100 > coral_accuracy


def test_auto_extracts_every_domain_and_fits_every_method_once(source_path, target_path, tmp_path):
    def spy_on(owner, name):
        return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))

    with spy_on(Adapter, "fit") as fit, spy_on(FeatureExtraction, "extract_features") as extract:
        classify(source_path, target_path, "auto", tmp_path)
    assert (fit.call_count, extract.call_count) == (5, 2)


@pytest.mark.usefixtures("disabled_plot")
def test_column_mismatch_raises_or_warns(data_directory, source_path, tmp_path, caplog):
    def write_table(columns, features):
        path, header = tmp_path / f"{columns}.csv", ",".join([*columns, "y"])
        np.savetxt(path, np.c_[features, LABELS], "%g", ",", header=header, comments="")
        return path

    source_table, target_table = write_table("abcde", SOURCE), write_table("pqrst", TARGET)
    with pytest.raises(UserError, match=r"bcadz\.csv: its columns .* only one of them has 'e'"):
        classify(source_table, write_table("bcadz", TARGET), "coral", tmp_path / "out")
    reversed_table = write_table("tsrqp", TARGET[:, ::-1])
    for method, source in ("dama", source_table), ("a_svm", source_path):
        classify(source, target_table, method, tmp_path / method, data_directory / "labelled.npz")
        model = load_classifier(tmp_path / method)
        assert model.predict(reversed_table) == model.predict(target_table)
    assert "by position" not in caplog.text
    model.predict(source_table)
    assert "abcde.csv: has the unknown column 'a'" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,label\n1,2,x\n1,two,y", ":3: 'two' in the column 'b' is not a number"),
        ("a,b,label\n1,2,x\n\n1,y", ":4: has 2 fields"),
        ("a,b,label\n1,nan,x", "line 2 has a value that is NaN"),
        ("1,2,3\n4,5,6", "expected a header"),
        ("a,label,class\n1,2,3", "ambiguous"),
        ("a,b\n1,2", "has no labels"),
        ("a,label\n1,x\n2,y", "X has 1 features, but X_target has 5"),
    ],
)
def test_invalid_table_raises_before_writing_output(target_path, tmp_path, text, message):
    (tmp_path / "bad.csv").write_text(text)
    with pytest.raises(UserError, match=f"bad.csv.*{message}"):
        classify(tmp_path / "bad.csv", target_path, "coral", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--method corral", "Did you mean coral"),
        ("--method dann", "needs images"),
        ("--method mmdt", "--labelled"),
        ("--method JDA --set n_components=0", "n_components must be"),
        ("--method tca --set n_components=true", "must be a positive integer"),
        ("--method tca --set regularization=null", "must be a positive number"),
        ("--method tca --set normalize=no", "must be true or false"),
        ("--method tca --set classifier__C=1", "custom classifier"),
        ("--method tca --set gamma__x=1", "no parameter 'gamma__x'"),
    ],
)
def test_invalid_method_options_are_rejected(source_path, target_path, tmp_path, options, message):
    paths = "--source", source_path, "--target", target_path, "--output", tmp_path / "out"
    assert message in run_cli("classify", *paths, *options.split())


def test_saved_model_rejects_training_options(target_path, tmp_path):
    paths = "--model", "model", "--target", target_path, "--output", tmp_path / "out"
    assert "only predicts" in run_cli("classify", *paths, "--method", "jda")


def test_image_directories_use_feature_cache_and_escape_names(tmp_path, monkeypatch):
    source, target, first_run = tmp_path / "source", tmp_path / "target", tmp_path / "first"
    classes = ["=1+1", "<i>b", "-1"]
    for index, image in enumerate(CLEAN_IMAGES[:12, ..., None].repeat(3, axis=3)):
        write_image(source / classes[index % 3] / f"{index}.png", image)
        write_image(target / f"@{index:02}.png", image // 2 + 9)
    # The digits backbone replaces the default one, which would be downloaded.
    backbone = Backbone("digits", 16, pretrained=False)
    monkeypatch.setattr("vda.classification.deep.network.Backbone", lambda *_, **__: backbone)
    extraction = FeatureExtraction(backbone="digits", image_size=16)
    monkeypatch.setattr(
        "vda.classification.classify.choose_feature_extraction", lambda *_: extraction
    )

    classify(source, target, "sa", first_run)
    predictions = read_predictions(first_run)
    assert [row["label"] for row in predictions] == ["'=1+1", "<i>b", "-1"] * 4
    assert predictions[0]["sample"] == "'@00.png"
    assert "<i>" not in (first_run / "report.html").read_text()

    # Neither another method nor a plot of another subsample may run the backbone again.
    with monkeypatch.context() as patch:
        patch.setattr("vda.classification.deep.network.run_in_batches", None)
        patch.setattr("vda.classification.embedding_plot.MAX_POINTS_PER_DOMAIN", 5)
        classify(source, target, "coral", tmp_path / "other")

    output = tmp_path / "second"
    assert run_cli("classify", "--model", first_run, "--target", target, "--output", output) == 0
    assert read_predictions(output) == predictions


def test_deep_method_trains_with_classify_and_evaluates_with_train(data_directory, tmp_path):
    source = shutil.copy(data_directory / "clean.npz", data_directory / "🚗.npz")
    paths = "--source", source, "--target", data_directory / "noisy.npz", "--output", tmp_path
    overrides = "--set", "SOLVER.MAX_ITER=30", "--set", "SOLVER.IMS_PER_BATCH=16"
    assert run_cli("classify", *paths, "--method", "dann", *overrides) == 0
    [metrics] = json.loads((tmp_path / "metrics.json").read_text())["test"].values()
    assert metrics["accuracy"] > 90
    assert run_cli("train", "--config-file", tmp_path / "run.yaml", "--eval-only") == 0
    assert read_predictions(tmp_path / "evaluation") == read_predictions(tmp_path)
