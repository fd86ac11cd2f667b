"""A model that has passed validation stays on disk, and serves again when it fits."""

import json
import shutil

import pytest
from PIL import Image

from tests.helpers.cameras import DAY, NIGHT, PHASE_LENGTH, render_lit_frame, render_phases
from vda.detection.detectors import load_detector
from vda.detection.detectors.base import Detector
from vda.errors import UserError
from vda.video.drift import Appearance
from vda.video.recipe import Recipe
from vda.video.session import CameraSession
from vda.video.stream import stream
from vda.video.validated_models import ValidatedModel, ValidatedModels


@pytest.fixture
def model(contrast_sensitive_model):
    return contrast_sensitive_model


def write_sequence(directory, images):
    (directory / "sequence/img1").mkdir(parents=True)
    (directory / "sequence/seqinfo.ini").write_text("[Sequence]\nframeRate=8\n")
    for number, image in enumerate(images, 1):
        Image.fromarray(image).save(directory / f"sequence/img1/{number}.png")
    return directory / "sequence"


def run_stream(*arguments, **options):
    """With enough effort that each round ends within the frame that starts it."""
    return stream(*arguments, recipe=Recipe(effort=100), **options)


def list_events(metrics):
    return [event["what"] for event in metrics["events"]]


def load_preprocessing(directory):
    return load_detector(directory).preprocessing


def test_glitches_leave_the_validated_model_serving(model, tmp_path):
    images = render_phases(DAY, DAY)
    images[70:74] = [0 * images[0]] * 4
    images[80:100] = [images[79]] * 20
    images[-1] = images[-1][:40]
    metrics = run_stream(model, write_sequence(tmp_path, images), tmp_path / "out")
    assert metrics["adapted"] and metrics["agreement"]["adapted"] == 100
    assert not any("drift" in event or "original model" in event for event in list_events(metrics))


def test_one_model_per_appearance_is_retained_across_resume(model, tmp_path):
    sequence, output = write_sequence(tmp_path, render_phases(DAY, NIGHT, DAY)), tmp_path / "out"
    run_stream(model, sequence, output, frames=range(1, PHASE_LENGTH + 1))
    day = load_preprocessing(output)
    metrics = run_stream(
        model, sequence, output, frames=range(1, 2 * PHASE_LENGTH + 1), resume=True
    )
    night = load_preprocessing(output)
    assert len({day, night, load_preprocessing(model)}) == 3
    assert [load_preprocessing(entry["path"]) for entry in metrics["models"]] == [day, night]
    assert [entry["serving"] for entry in metrics["models"]] == [False, True]
    for entry in metrics["models"]:
        assert f"models/{entry['name']}" in metrics["verdict"]
        assert f"<td>models/{entry['name']}" in (output / "report.html").read_text()

    events = list_events(run_stream(model, sequence, output, resume=True))
    assert any(
        f"the retained model {metrics['models'][0]['name']} took over" in event for event in events
    )
    assert len(list(output.glob("models/*/model.json"))) == 2


def test_interrupted_save_is_completed(model, tmp_path, monkeypatch):
    save, interrupts = Detector.save, [KeyboardInterrupt]

    def save_or_interrupt(detector, directory, replace=False):
        if directory.parent.name == "models" and interrupts:
            raise interrupts.pop()
        save(detector, directory, replace)

    monkeypatch.setattr(Detector, "save", save_or_interrupt)
    metrics = run_stream(model, write_sequence(tmp_path, render_phases(DAY)), tmp_path / "out")
    [entry] = metrics["models"]
    assert not interrupts and load_preprocessing(entry["path"]) != load_preprocessing(model)


def test_format_version_1_progress_resumes_with_its_model(model, tmp_path):
    sequence, output = write_sequence(tmp_path, render_phases(DAY, NIGHT)), tmp_path / "out"
    run_stream(model, sequence, output, frames=range(1, PHASE_LENGTH + 1))
    day, progress = load_preprocessing(output), json.loads((output / "progress.json").read_text())
    progress = {key: progress[key] for key in ("totals", "tracker", "timeline", "events")}
    progress["uncorrected"] = load_preprocessing(model).model_dump(mode="json")
    (output / "progress.json").write_text(json.dumps(progress))
    shutil.rmtree(output / "models")
    metrics = run_stream(model, sequence, output, frames=range(1, PHASE_LENGTH + 2), resume=True)
    assert metrics["adapted"]
    metrics = run_stream(model, sequence, output, resume=True)
    assert load_preprocessing(metrics["models"][0]["path"]) == day != load_preprocessing(output)


@pytest.fixture
def add_model(model, tmp_path):
    """A function that adds a model validated at a grey level, and returns the names on disk."""
    sequence = write_sequence(tmp_path, [render_lit_frame(0, DAY)])
    session = CameraSession("stream", model, sequence, tmp_path / "out")
    models = ValidatedModels(session.run_directory, session.original, session.options)

    def add_entry(frame, level, kind="adapted"):
        appearance = Appearance.measure([render_lit_frame(0, level)])
        entry = ValidatedModel(frame, kind, appearance)
        models.add(entry, session.original)
        return sorted(path.parent.name for path in tmp_path.glob("out/models/*/model.json"))

    with session.start_run():
        yield add_entry


def test_gradual_changes_retain_one_model_per_appearance(add_model):
    for frame, level in enumerate([180, 155, 130, 105, 80, 105, 130, 155, 180] * 2, 1):
        names = add_model(frame, level)
    assert len(names) == 3 and names[-1] == "frame-000018"


def test_untrained_model_does_not_supersede_trained_model(add_model):
    add_model(1, DAY)
    assert add_model(2, DAY, "corrected") == ["frame-000001", "frame-000002"]
    assert add_model(3, DAY) == ["frame-000003"]


def test_failed_save_retains_earlier_model(add_model, tmp_path, monkeypatch):
    def fail_to_save(*_, **__):
        raise UserError("cannot write: No space left on device")

    add_model(1, DAY)
    monkeypatch.setattr(Detector, "save", fail_to_save)
    with pytest.raises(UserError, match="No space"):
        add_model(2, DAY)
    assert load_detector(tmp_path / "out/models/frame-000001").classes == ("car",)
