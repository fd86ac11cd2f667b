"""Commands remove and replace only their own outputs, and leave no stale result."""

import json
import shutil

import numpy as np
import pytest

from tests.helpers.support import same_weights, saved_weights, toy_config, weights_after
from vda.data.frames import open_source
from vda.data.images import write_image
from vda.data.timestamps import read_timestamps
from vda.detection.detect import detect
from vda.detection.export import export
from vda.detection.select import select
from vda.detection.train import evaluate_only, train
from vda.errors import UserError
from vda.files import write_text
from vda.outputs import MANIFEST_NAME, OutputDirectory


@pytest.fixture(scope="module")
def finished_run(toy_data, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("finished") / "run"
    train(
        toy_config(toy_data, output_directory, {"DATASETS.TEST": toy_data / "fog/val/labels.json"})
    )
    return output_directory


@pytest.fixture
def run_directory(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def list_file_names(directory):
    files = [file for file in directory.rglob("[!.]*") if file.is_file()]
    return sorted(file.relative_to(directory).as_posix() for file in files)


def test_remove_deletes_only_unchanged_outputs(tmp_path):
    directory = OutputDirectory(tmp_path)
    with directory.lock():
        for name in "a/output.txt", "b/output.txt", "edited.txt":
            write_text(tmp_path / name, "output")
    write_text(tmp_path / "b/user.txt", "written outside the lock")
    (tmp_path / "edited.txt").write_text("OUTPUT")
    with directory.lock():
        directory.remove(tmp_path)
    assert list_file_names(tmp_path) == ["b/user.txt", "edited.txt"]
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize("name", ["../outside.txt", "{tmp_path}/outside.txt"])
def test_manifest_cannot_name_files_outside_its_directory(tmp_path, name):
    (tmp_path / "outside.txt").write_text("user")
    (tmp_path / "run").mkdir()
    manifest = {name.format(tmp_path=tmp_path): None}
    (tmp_path / "run" / MANIFEST_NAME).write_text(json.dumps(manifest))
    OutputDirectory(tmp_path / "run").delete()
    assert list_file_names(tmp_path) == ["outside.txt"]


def test_write_in_locked_directory_never_replaces_unrecorded_file(tmp_path):
    (tmp_path / "notes.txt").write_text("user")
    with OutputDirectory(tmp_path).lock(), pytest.raises(UserError, match="no record of writing"):
        write_text(tmp_path / "notes.txt", "output")
    assert (tmp_path / "notes.txt").read_text() == "user"


@pytest.mark.parametrize("name", ["metrics.json", "report.html", "detections.json"])
def test_train_overwrite_refuses_user_file_with_result_name(toy_data, tmp_path, name):
    (tmp_path / name).write_text("user")
    config = toy_config(toy_data, tmp_path, {"DATASETS.TEST": toy_data / "fog/val/labels.json"})
    with pytest.raises(UserError, match=f"{name} already exists"):
        train(config, overwrite=True)
    assert list_file_names(tmp_path) == [name] and (tmp_path / name).read_text() == "user"


@pytest.mark.parametrize("flag", ["overwrite", "resume"])
def test_train_keeps_user_files_and_inputs_in_run_subdirectories(toy_data, run_directory, flag):
    test_directory = shutil.copytree(toy_data / "night/val", run_directory / "evaluation/night")
    user_files = [run_directory / name / "notes.txt" for name in ("model", "tensorboard")]
    for file in user_files:
        file.write_text("user")
    expected = list_file_names(test_directory)
    config = toy_config(toy_data, run_directory, {"DATASETS.TEST": test_directory / "labels.json"})
    assert list(train(config, **{flag: True})["test"]) == [str(test_directory / "labels.json")]
    assert list_file_names(test_directory) == expected
    assert [file.read_text() for file in user_files] == ["user", "user"]


def test_train_refuses_to_replace_output_that_is_now_its_input(toy_data, run_directory):
    expected = list_file_names(run_directory)
    settings = {"DATASETS.TRAIN": run_directory / "detections.json"}
    with pytest.raises(UserError, match=r"replace its own input, .*detections\.json"):
        train(toy_config(toy_data, run_directory, settings), overwrite=True)
    assert list_file_names(run_directory) == expected


def test_train_overwrite_removes_results_that_it_does_not_rewrite(toy_data, run_directory):
    test_settings = {"DATASETS.TEST": toy_data / "night/val/labels.json"}
    evaluate_only(toy_config(toy_data, run_directory, test_settings))
    assert (run_directory / "evaluation/metrics.json").exists()
    train(toy_config(toy_data, run_directory), overwrite=True)
    assert not (run_directory / "evaluation").exists()
    assert not (run_directory / "detections.json").exists()
    assert len(list((run_directory / "tensorboard").iterdir())) == 1


def test_run_without_manifest_resumes_and_keeps_user_files(toy_data, run_directory):
    for file in run_directory.glob(".vda-*.json"):  # as in format version 1
        file.unlink()
    (run_directory / "tensorboard/notes.txt").write_text("user")
    assert (
        train(toy_config(toy_data, run_directory, {"SOLVER.MAX_ITER": 6}), resume=True)["steps"]
        == 6
    )
    assert train(toy_config(toy_data, run_directory), overwrite=True)["steps"] == 4
    assert (run_directory / "tensorboard/notes.txt").read_text() == "user"


def test_detect_overwrite_removes_results_of_other_kinds(run_cli, finished_run, toy_data, tmp_path):
    arguments = "--output", tmp_path, "--overwrite"
    assert (
        run_cli("detect", finished_run, toy_data / "fog/val/video.mp4", "--track", *arguments)[0]
        == 0
    )
    assert {"detections.txt", "tracks.txt"} <= set(list_file_names(tmp_path))
    assert run_cli("detect", finished_run, toy_data / "fog/val/images", *arguments)[0] == 0
    assert list_file_names(tmp_path) == ["detections.json"]


@pytest.mark.parametrize("name", ["detections.txt", "tracks.txt"])
def test_detect_overwrite_keeps_user_file(run_cli, finished_run, toy_data, tmp_path, name):
    (tmp_path / name).write_text("user")
    arguments = toy_data / "fog/val/video.mp4", "--track", "--output", tmp_path, "--overwrite"
    assert f"{name} already exists" in run_cli("detect", finished_run, *arguments)[0]
    assert list_file_names(tmp_path) == [name] and (tmp_path / name).read_text() == "user"


@pytest.mark.parametrize(
    ("command_name", "file_name"),
    [("adapt", "clip.mp4"), ("stream", "tracks.txt"), ("stream", "report.html")],
)
def test_camera_overwrite_keeps_user_file(
    run_cli, finished_run, toy_data, tmp_path, command_name, file_name
):
    (tmp_path / file_name).write_text("user")
    arguments = finished_run, toy_data / "fog/val/video.mp4", "--output", tmp_path, "--overwrite"
    assert f"{file_name} already exists" in run_cli(command_name, *arguments)[0]
    assert (tmp_path / file_name).read_text() == "user"


def test_detect_skips_and_counts_truncated_image(finished_run, toy_data, tmp_path, caplog):
    images = shutil.copytree(toy_data / "fog/val/images", tmp_path / "images")
    complete = json.loads(detect(finished_run, images, tmp_path / "complete").read_text())
    (images / "000005.jpg").write_bytes((images / "000005.jpg").read_bytes()[:1500])
    partial = json.loads(detect(finished_run, images, tmp_path / "partial").read_text())

    def count_boxes(content):
        image_ids = [annotation["image_id"] for annotation in content["annotations"]]
        return {image["file_name"]: image_ids.count(image["id"]) for image in content["images"]}

    expected = count_boxes(complete)
    del expected[str(images / "000005.jpg")]
    assert count_boxes(partial) == expected
    assert "skipped 1 unreadable images" in caplog.text and "000005.jpg" in caplog.text


def test_named_output_file_never_replaces_input(run_directory, toy_data):
    expected = saved_weights(run_directory)
    weights_file = run_directory / "model/model.safetensors"
    with pytest.raises(UserError, match="is an input"):
        export(run_directory, "onnx", weights_file, overwrite=True)
    with pytest.raises(UserError, match="is an input"):
        select(run_directory, toy_data / "fog/val/images", weights_file, overwrite=True)
    assert same_weights(saved_weights(run_directory), expected)


def test_export_overwrite_keeps_user_file(finished_run, tmp_path):
    (tmp_path / "hubconf.py").write_text("user")
    with pytest.raises(UserError, match=r"hubconf\.py already exists"):
        export(finished_run, "torchvision", tmp_path, overwrite=True)
    assert list_file_names(tmp_path) == ["hubconf.py"]


def test_resume_accepts_moved_output_and_gives_uninterrupted_weights(
    toy_data, run_directory, tmp_path
):
    expected = weights_after(toy_data, tmp_path / "uninterrupted")
    assert same_weights(weights_after(toy_data, run_directory, resume=True), expected)


def test_convert_and_inspect_never_replace_their_inputs(run_cli, tmp_path):
    image = tmp_path / "a.png"
    write_image(image, np.zeros((20, 20, 3), np.uint8))
    shape = {"label": "car", "shape_type": "rectangle", "points": [[1, 1], [9, 9]]}
    labelme = {"version": "5.0.1", "shapes": [shape], "imagePath": "a.png", "imageData": None}
    (tmp_path / "a.json").write_text(json.dumps(labelme | {"imageWidth": 20, "imageHeight": 20}))
    expected = {file: file.read_bytes() for file in tmp_path.iterdir()}
    arguments = tmp_path, "--overwrite", "--output"
    assert "would replace" in run_cli("data", "convert", *arguments, tmp_path / "a.json")[0]
    assert "is an input" in run_cli("data", "inspect", *arguments, image)[0]
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == expected
    for _ in range(2):
        assert run_cli("data", "convert", *arguments, tmp_path / "coco.json")[0] == 0


def test_track_overwrite_removes_tracks_of_other_sequences(run_cli, tmp_path):
    rows = "".join(f"{frame},-1,10,10,20,40,0.9,1,-1,-1\n" for frame in (1, 2, 3))
    for name in "a", "b":
        write_text(tmp_path / f"sequences/{name}/det/det.txt", rows)
    arguments = "--output", tmp_path / "tracks", "--overwrite"
    assert run_cli("track", tmp_path / "sequences", *arguments)[0] == 0
    assert list_file_names(tmp_path / "tracks") == ["a/tracks.txt", "b/tracks.txt"]
    assert run_cli("track", tmp_path / "sequences/a", *arguments)[0] == 0
    assert list_file_names(tmp_path / "tracks") == ["tracks.txt"]
    assert "its own input" in run_cli("track", tmp_path / "tracks/tracks.txt", *arguments)[0]


def test_convert_refuses_bare_rows_and_writes_no_zero_size(run_cli, tmp_path):
    write_text(tmp_path / "rows/detections.txt", "1,-1,10,10,20,40,0.9,1,-1,-1\n")
    arguments = "--output", tmp_path / "coco.json"
    message = run_cli("data", "convert", tmp_path / "rows/detections.txt", *arguments)[0]
    assert "no images or image size" in message
    write_text(tmp_path / "kitti/label_2/000000.txt", "Car 0 0 0 10 10 50 40 0 0 0 0 0 0 0\n")
    assert run_cli("data", "convert", tmp_path / "kitti", *arguments)[0] == 0
    [image] = json.loads((tmp_path / "coco.json").read_text())["images"]
    assert set(image) == {"id", "file_name"}


def test_resumed_stream_keeps_timestamps(run_cli, finished_run, toy_data, tmp_path):
    video = toy_data / "fog/val/video.mp4"
    arguments = "stream", finished_run, video, "--output", tmp_path
    assert run_cli(*arguments, "--frames", "1:5")[0] == run_cli(*arguments, "--resume")[0] == 0
    timestamps = read_timestamps(tmp_path / "detections.timestamps.csv")
    expected = open_source(video).get_timestamps()
    assert timestamps.get_seconds(np.arange(1, 13)) == pytest.approx(expected, abs=1e-3)
