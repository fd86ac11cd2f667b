"""`vda adapt` on several cameras, in one process."""

import json
import pickle
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from tests.helpers.cameras import (
    BACKGROUND,
    add_haze,
    generate_pseudo_labels,
    predict_moving_box,
    read_images,
    save_dark_box_labels,
    save_dark_box_video,
    save_video,
)
from tests.helpers.support import same_weights, saved_weights
from vda.data.camera_list import Camera
from vda.detection.detectors import load_detector
from vda.engine.ray_worker import JobContext, Outcome
from vda.errors import UserError
from vda.serving.adapt import adapt_cameras, adapt_on_cluster
from vda.video import shared_student
from vda.video.adapt import OfflineAdapter, adapt
from vda.video.recipe import Recipe
from vda.video.shared_student import PseudoLabelSet
from vda.video.student_trainer import StudentTrainer

OPTIONS = {"recipe": Recipe(effort=0.01)}


@pytest.fixture
def cameras(tmp_path):
    return [
        Camera(name=name, input=str(save_dark_box_video(tmp_path / f"{name}.mp4")))
        for name in ("door", "yard")
    ]


def test_camera_equals_run_alone_and_survives_failure_of_another(stub_model, cameras, tmp_path):
    output, broken = tmp_path / "out", Camera(name="broken", input=str(tmp_path / "broken.mp4"))
    (tmp_path / "broken.mp4").write_text("not a video")
    with pytest.raises(UserError, match=r"1 of 2 cameras failed.*\n  broken: "):
        adapt_cameras(stub_model, [broken, cameras[0]], output, **OPTIONS)
    summary = json.loads((output / "metrics.json").read_text())["cameras"]
    assert [row["state"] for row in summary.values()] == ["failed", "finished"]
    expected = adapt(stub_model, cameras[0].input, tmp_path / "alone", **OPTIONS)
    for key in "verdict", "agreement", "views", "candidates":
        assert summary["door"][key] == expected[key]
    for name in "run.yaml", "model/model.json", "model/model.safetensors", "review/labels.json":
        assert (output / "cameras/door" / name).read_bytes() == (
            tmp_path / "alone" / name
        ).read_bytes()

    shutil.copy(cameras[0].input, broken.input)
    report_time = (output / "cameras/door/report.html").stat().st_mtime_ns
    with pytest.raises(UserError, match="--resume"):
        adapt_cameras(stub_model, [broken, cameras[0]], output, **OPTIONS)
    metrics = adapt_cameras(stub_model, [broken, cameras[0]], output, resume=True, **OPTIONS)
    assert metrics["cameras"]["broken"]["verdict"] == expected["verdict"]
    with pytest.raises(UserError, match=r"^\S+ has no class 'dog'"):
        adapt_cameras(stub_model, cameras, output, overwrite=True, classes=["dog"])
    assert (output / "cameras/door/report.html").stat().st_mtime_ns == report_time


def test_wrong_argument_is_stated_once_and_writes_no_summary(stub_model, cameras, tmp_path):
    other_model = [cameras[0], Camera(name="other", input=cameras[0].input, model="other")]
    labels = save_dark_box_labels(tmp_path, [2, 4]).rename(tmp_path / "yard.json")
    template = tmp_path / "{camera}.json"
    for selected, options, message in (
        (cameras, {"classes": ["dog"]}, r"^\S+ has no class 'dog'"),
        (cameras, {"labels": labels}, "labels describe one camera"),
        (cameras, {"train_labels": tmp_path / "{camera}.txt"}, "exists for no camera"),
        (cameras, {"train_labels": template, "shared_model": True}, "not both"),
        (other_model, {"shared_model": True}, "needs one original model"),
    ):
        with pytest.raises(UserError, match=message):
            adapt_cameras(stub_model, selected, tmp_path / "out", **options)
    assert not (tmp_path / "out/metrics.json").exists()


def test_labels_and_regions_apply_to_their_own_camera(stub_model, cameras, tmp_path):
    save_dark_box_labels(tmp_path, range(1, 13)).rename(tmp_path / "yard.json")
    everything = (((0, 0), (1, 0), (1, 1), (0, 1)),)
    door = Camera(name="door", input=cameras[0].input, ignored_regions=everything)
    options = {"labels": tmp_path / "{camera}.json", **OPTIONS}
    metrics = adapt_cameras(stub_model, [door, cameras[1]], tmp_path / "out", **options)["cameras"]
    assert metrics["door"]["labelled"] is None and metrics["door"]["objects"] == 0
    assert metrics["yard"]["labelled"]["original"]["AP50"] > 90 and metrics["yard"]["objects"] == 1


def test_retry_on_cluster_resumes_only_its_own_run(stub_model, cameras, tmp_path, monkeypatch):
    """Each job runs in this process, first as if an attempt had died before it started."""

    def run_jobs(jobs):
        [job] = jobs
        function = pickle.loads(pickle.dumps(job.function))
        first = function(JobContext(is_retry=True))
        monkeypatch.delattr(OfflineAdapter, "run")
        assert function(JobContext(is_retry=True)) == first
        return {job.name: Outcome(first)}

    output, cluster = tmp_path / "out", SimpleNamespace(run_jobs=run_jobs)
    with pytest.raises(UserError, match="a webcam belongs to one machine"):
        adapt_on_cluster(stub_model, Camera(name="usb", input="0"), output, "auto")
    adapt(stub_model, cameras[0].input, output, **OPTIONS)
    monkeypatch.setattr("vda.serving.adapt.connect_for_cameras", lambda *_: nullcontext(cluster))
    metrics = adapt_on_cluster(stub_model, cameras[1], output, "auto", overwrite=True, **OPTIONS)
    assert metrics["input"] == cameras[1].input


def test_pseudo_labels_are_subsampled_saved_and_relabelled_by_name(tmp_path):
    frames = list(generate_pseudo_labels(predict_moving_box(), background=BACKGROUND).values())
    frames = [frame.extend(np.ones((2, 4)), np.array([1, -2])) for frame in frames]
    frames[0] = frames[0]._replace(foreground_mask=None)
    PseudoLabelSet(["car", "bus"], ["car"], frames).save(tmp_path / "file", 6)
    loaded = PseudoLabelSet.load(tmp_path / "file", "door", 3)
    np.testing.assert_equal(loaded.frames, [row._replace(camera="door") for row in frames[::10]])
    assert loaded.track_count == 1
    assert loaded.relabel(["person", "car"])[0].labels.tolist() == [1, -2]


def test_shared_student_resumes_and_is_saved_only_where_it_passes(
    trained_run, large_toy_data, tmp_path, monkeypatch
):
    images = [add_haze(image) for image in read_images(large_toy_data / "clear/val/video.mp4")]
    videos = {"first": images[:48], "second": images[48:96], "empty": [images[0] * 0] * 12}
    cameras = [
        Camera(name=name, input=str(save_video(tmp_path / f"{name}.mp4", frames)))
        for name, frames in videos.items()
    ]
    output, fit, training_sets = tmp_path / "out", StudentTrainer.fit, []

    def interrupt_once(trainer, directory):
        training_sets.append(trainer._trainer.batches._training_set)
        if len(training_sets) == 1:
            raise KeyboardInterrupt
        return fit(trainer, directory)

    monkeypatch.setattr(StudentTrainer, "fit", interrupt_once)
    monkeypatch.setattr(shared_student, "MAX_SHARED_FRAMES", 60)
    with pytest.raises(KeyboardInterrupt):
        adapt_cameras(trained_run, cameras, output, shared_model=True, **OPTIONS)
    metrics = adapt_cameras(trained_run, cameras, output, shared_model=True, resume=True, **OPTIONS)

    assert len(training_sets) == 2
    assert [frame.camera for frame in training_sets[1].frames] == ["first"] * 20 + ["second"] * 20
    shared_weights, original_weights = saved_weights(output), saved_weights(trained_run)
    assert not same_weights(shared_weights, original_weights)
    for name in "first", "second":
        result = metrics["cameras"][name]
        assert result["agreement"]["adapted"] > result["agreement"]["original"]
        assert result["shared_with"] == ["first", "second"]
        is_saved = result["candidates"][0]["saved"]
        assert same_weights(saved_weights(output / "cameras" / name), shared_weights) == is_saved
    assert any(metrics["cameras"][name]["candidates"][0]["saved"] for name in ("first", "second"))
    assert same_weights(saved_weights(output / "cameras/empty"), original_weights)
    assert 0 < load_detector(output).score_threshold < 1
    assert not list(output.rglob("pseudo_labels.safetensors"))
