"""`vda adapt`, end to end."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.helpers.cameras import (
    LOW_EFFORT,
    TEST_FRAMES,
    compute_model_ap50,
    read_images,
    save_dark_box_video,
    save_video,
)
from tests.helpers.support import same_weights, saved_weights, tiny_detector
from vda.data.formats import read_labelled
from vda.data.images import read_image
from vda.detection.detect import detect
from vda.detection.detectors import load_detector
from vda.engine.checkpoint import save_checkpoint
from vda.errors import UserError
from vda.evaluation.average_precision import evaluate
from vda.files import write_text
from vda.video import student_trainer, validation
from vda.video.adapt import adapt
from vda.video.pipeline import CameraPipeline
from vda.video.stream import stream
from vda.video.student_trainer import PseudoLabelObjective

RUN_OPTIONS = {"frames": range(1, 129), "recipe": LOW_EFFORT}


@pytest.fixture(scope="module")
def completed_run(trained_run, hazy_video, video_labels, tmp_path_factory):
    """The run directory and the metrics of adapting to the first 128 frames of `hazy_video`."""
    output = tmp_path_factory.mktemp("adapted")
    return output, adapt(trained_run, hazy_video, output, labels=video_labels, **RUN_OPTIONS)


def test_adapt_improves_ap50_on_unseen_frames(
    completed_run, trained_run, hazy_video, video_labels, tmp_path
):
    output, metrics = completed_run
    original_ap50 = compute_model_ap50(trained_run, hazy_video, video_labels, tmp_path)
    adapted_ap50 = compute_model_ap50(output, hazy_video, video_labels, tmp_path)
    assert metrics["adapted"] and adapted_ap50 > original_ap50 + 20
    assert metrics["labelled"]["adapted"]["AP50"] > metrics["labelled"]["original"]["AP50"]
    assert load_detector(output).get_architecture() == load_detector(trained_run).get_architecture()
    assert json.loads((output / "metrics.json").read_text()) == metrics
    report = (output / "report.html").read_text()
    assert "Saved the adapted model" in report and report.count("data:image/jpeg") == 7
    assert len(read_images(output / "clip.mp4")) > 5
    assert 0 < load_detector(output).score_threshold == metrics["score_threshold"] < 1


def test_review_set_has_frames_by_number_with_pseudo_labels(completed_run, hazy_video):
    review, images = read_labelled(completed_run[0] / "review/labels.json"), read_images(hazy_video)
    assert len(review) == 15 and len(review.boxes) > 15 and np.isnan(review.scores).all()
    for path in map(Path, review.files):
        assert np.abs(read_image(path) - images[int(path.stem) - 1].astype(int)).mean() < 1.5


def test_corrected_review_set_is_never_replaced(completed_run, trained_run, hazy_video, tmp_path):
    output = shutil.copytree(completed_run[0], tmp_path / "run")
    labels = output / "review/labels.json"
    with pytest.raises(UserError, match="would replace its own input"):
        adapt(trained_run, hazy_video, output, overwrite=True, train_labels=labels)
    labels.write_text(labels.read_text() + "\n")
    with pytest.raises(UserError, match="changed since vda wrote it"):
        adapt(trained_run, hazy_video, output, overwrite=True)
    assert len(list(output.glob("review/images/*"))) == 15


def test_class_that_is_not_adapted_keeps_its_accuracy(
    trained_run, hazy_video, video_labels, tmp_path
):
    def compute_car_ap50(model):
        rows = detect(model, hazy_video, tmp_path / "rows", ["car"], TEST_FRAMES, overwrite=True)
        return evaluate(video_labels, rows, classes=["car"], frames=TEST_FRAMES)["AP50"]

    metrics = adapt(trained_run, hazy_video, tmp_path / "out", ["person"], **RUN_OPTIONS)
    assert metrics["adapted"] and "car" in metrics["validation"]["adapted"]["classes"]
    assert compute_car_ap50(tmp_path / "out") > compute_car_ap50(trained_run) - 1


def test_named_student_learns_from_further_teacher(
    trained_run, clear_video, video_labels, tmp_path
):
    tiny_detector(classes=["bus"]).save(tmp_path / "blind")
    options = {"teachers": [trained_run], "student": trained_run, **RUN_OPTIONS}
    metrics = adapt(tmp_path / "blind", clear_video, tmp_path / "out", ["car"], **options)
    assert metrics["verdict"].startswith("Saved the distilled model")
    assert metrics["agreement"]["original"] == 0 and metrics["agreement"]["adapted"] > 70
    with pytest.raises(UserError, match="--compact or --student"):
        adapt(trained_run, clear_video, tmp_path / "other", compact=True, **options)


def test_interrupted_run_without_labels_resumes_to_identical_weights(
    completed_run, trained_run, hazy_video, tmp_path, monkeypatch
):
    after_step = PseudoLabelObjective.after_step

    def interrupt_after_checkpoint(objective, step):
        if (tmp_path / "checkpoint.pt").exists():
            raise KeyboardInterrupt
        after_step(objective, step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PseudoLabelObjective, "after_step", interrupt_after_checkpoint)
        adapt(trained_run, hazy_video, tmp_path, **RUN_OPTIONS)
    assert same_weights(saved_weights(tmp_path), saved_weights(trained_run))
    with pytest.raises(UserError, match="--resume"):
        adapt(trained_run, hazy_video, tmp_path, **RUN_OPTIONS)
    adapt(trained_run, hazy_video, tmp_path, resume=True, **RUN_OPTIONS)
    assert same_weights(saved_weights(tmp_path), saved_weights(completed_run[0]))


def test_format_version_1_checkpoint_initializes_the_student(
    trained_run, hazy_video, tmp_path, monkeypatch
):
    students = []

    def record_and_interrupt(trainer, _):
        students.append(trainer.ema_model)
        raise KeyboardInterrupt

    monkeypatch.setattr(student_trainer.StudentTrainer, "fit", record_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        adapt(trained_run, hazy_video, tmp_path, **RUN_OPTIONS)
    expected = {key: value + 1 for key, value in students[0].state_dict().items()}
    objective = {f"student.{key}": value for key, value in expected.items()}
    save_checkpoint(tmp_path / "checkpoint.pt", {"objective": objective})
    progress = {"correction": [2.0, [0, 0, 0]], "views": {}, "found": [], "basis": [1.0, []]}
    (tmp_path / "progress.json").write_text(json.dumps(progress))
    (tmp_path / ".vda-outputs.json").unlink()
    with pytest.raises(KeyboardInterrupt):
        adapt(trained_run, hazy_video, tmp_path, resume=True, **RUN_OPTIONS)
    assert same_weights(students[1].state_dict(), expected)
    assert students[1].preprocessing.std[0] == load_detector(trained_run).preprocessing.std[0] / 2


def test_resume_validates_saved_student_without_training(
    completed_run, trained_run, hazy_video, tmp_path
):
    expected_output, expected_metrics = completed_run
    output = shutil.copytree(expected_output, tmp_path / "run")
    (output / "metrics.json").unlink()  # as if the run had stopped while writing its report
    metrics = adapt(trained_run, hazy_video, output, resume=True, **RUN_OPTIONS)
    assert metrics["agreement"] == expected_metrics["agreement"]
    assert [entry["serving"] for entry in metrics["models"]] == [True]
    assert same_weights(saved_weights(output), saved_weights(expected_output))
    assert not (output / "tensorboard").exists()


def test_resume_restarts_if_budget_has_changed(stub_model, image_directory, tmp_path, monkeypatch):
    output, generate_pseudo_labels = tmp_path / "out", CameraPipeline.generate_pseudo_labels

    def save_student_and_interrupt(*_):
        write_text(output / "checkpoint.pt", "")
        tiny_detector(classes=["student"]).save(output / "model", replace=True)
        raise KeyboardInterrupt

    def assert_checkpoint_removed(*arguments):
        assert not (output / "checkpoint.pt").exists()
        return generate_pseudo_labels(*arguments)

    monkeypatch.setattr(CameraPipeline, "generate_pseudo_labels", save_student_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        adapt(stub_model, image_directory, output)
    monkeypatch.setattr(CameraPipeline, "generate_pseudo_labels", assert_checkpoint_removed)
    monkeypatch.setattr("vda.video.offline_teacher.get_budget_multiplier", lambda _: 3.0)
    metrics = adapt(stub_model, image_directory, output, resume=True)
    assert not metrics["adapted"] and "models/frame-000012" in metrics["verdict"]
    assert load_detector(output).classes == ("car",)
    assert load_detector(output / "models/frame-000012").classes == ("student",)


def test_degraded_student_is_rejected(trained_run, large_toy_data, tmp_path, monkeypatch):
    def flip_without_boxes(images):
        return images._replace(pixels=images.pixels.flip(2))

    monkeypatch.setattr(validation, "SKIP_TRAINING_AP50", 101)
    monkeypatch.setattr(student_trainer, "PHOTOMETRIC_AUGMENTATION", flip_without_boxes)
    monkeypatch.setattr(type(load_detector(trained_run)), "finetune_learning_rate", 0.01)
    images = large_toy_data / "clear/val/images"
    metrics = adapt(trained_run, images, tmp_path, frames=range(1, 49), recipe=LOW_EFFORT)
    assert metrics["agreement"]["adapted"] < metrics["agreement"]["original"]
    assert not metrics["adapted"] and "Kept the original" in (tmp_path / "report.html").read_text()
    assert same_weights(saved_weights(tmp_path), saved_weights(trained_run))
    assert load_detector(tmp_path / "rejected/adapted").classes == ("car", "person")
    assert "agreement went from" in (tmp_path / "rejected/adapted/reason.txt").read_text()


def test_empty_scene_leaves_model_unchanged(trained_run, tmp_path):
    video = save_video(tmp_path / "empty.mp4", [np.full((128, 256, 3), 120, np.uint8)] * 80)
    for command in adapt, stream:
        metrics = command(trained_run, video, tmp_path / "out", overwrite=True, recipe=LOW_EFFORT)
        assert not metrics["adapted"]
        assert same_weights(saved_weights(tmp_path / "out"), saved_weights(trained_run))
        if command is adapt:
            assert "finds too little" in metrics["verdict"]
            assert "--train-labels" in metrics["next_steps"][0]["command"]


def test_invalid_arguments_preserve_existing_run(completed_run, trained_run, hazy_video, tmp_path):
    output = shutil.copytree(completed_run[0], tmp_path / "run")
    for model, options, message in (
        (output, {}, "replace its own starting model"),
        (trained_run, {"classes": ["dog"]}, "has no class 'dog'"),
        (trained_run, {"labels": tmp_path / "missing.txt"}, "missing.txt"),
        (trained_run, {"frames": range(500, 600)}, "selects no frames; the source has 192"),
        (trained_run, {"frames": range(1, 5)}, "gives 4 frames"),
    ):
        with pytest.raises(UserError, match=message):
            adapt(model, hazy_video, output, overwrite=True, **options)
    assert same_weights(saved_weights(output), saved_weights(completed_run[0]))


def test_report_clip_cannot_overwrite_input(stub_model, tmp_path):
    with pytest.raises(UserError, match="would replace its own input"):
        adapt(stub_model, save_dark_box_video(tmp_path / "clip.mp4"), tmp_path, overwrite=True)


@pytest.mark.cuda
def test_batched_gpu_run_improves_ap50(trained_run, hazy_video, video_labels, tmp_path):
    metrics = adapt(trained_run, hazy_video, tmp_path / "out", frames=range(1, 129), device="cuda")
    original_ap50 = compute_model_ap50(trained_run, hazy_video, video_labels, tmp_path / "rows")
    adapted_ap50 = compute_model_ap50(tmp_path / "out", hazy_video, video_labels, tmp_path / "rows")
    assert metrics["candidates"][0]["accepted"] and metrics["candidates"][0]["kind"] == "adapted"
    assert adapted_ap50 > original_ap50 + 20
