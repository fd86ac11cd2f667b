"""A result is reused only while the content of its inputs is unchanged."""

import json
import os
import shutil

import pytest

from tests.helpers.support import TOY_CONFIG, toy_config, toy_settings
from vda.data.frames import open_source
from vda.detection.train import train
from vda.detection.transfer.config import StudyConfig
from vda.detection.transfer.study import transfer
from vda.errors import UserError
from vda.fingerprints import compute_model_digest
from vda.video.fingerprints import compute_source_fingerprint
from vda.video.stream import stream


@pytest.fixture
def data_root(toy_data, tmp_path):
    return shutil.copytree(toy_data, tmp_path / "data")


def move_first_box(labels_file):
    content = json.loads(labels_file.read_text())
    content["annotations"][0]["bbox"][1] += 3
    labels_file.write_text(json.dumps(content))


def replace_image(file):
    """Change the content of `file` but not its modification time, as `cp -p` and `rsync` can."""
    status = file.stat()
    shutil.copyfile(file.with_name("000009.jpg"), file)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    ("change", "name", "key"),
    [
        (move_first_box, "clear/train/labels.json", "DATASETS.TRAIN"),
        (replace_image, "clear/train/images/000001.jpg", "DATASETS.TRAIN"),
        (replace_image, "fog/train/images/000001.jpg", "DATASETS.UNLABELED"),
    ],
)
def test_resume_refuses_changed_training_data(data_root, tmp_path, change, name, key):
    config = toy_config(
        data_root, tmp_path / "run", {"ADAPT.DA_FASTER": "{}", "SOLVER.MAX_ITER": 1}
    )
    train(config)
    change(data_root / name)
    with pytest.raises(UserError, match=f"the content of {key} has changed"):
        train(config, resume=True)
    assert (tmp_path / "run/metrics.json").exists()


def test_study_reevaluates_changed_tests_and_refuses_changed_training_data(data_root, tmp_path):
    test_file = data_root / "fog/val/labels.json"
    settings = {"ADAPT.DA_FASTER": "{}", "SOLVER.MAX_ITER": 1, "DATASETS.TEST": test_file}
    overrides = toy_settings(data_root, tmp_path / "study", settings | {"STUDY.SEEDS": 0})
    config = StudyConfig.load(TOY_CONFIG, overrides)
    transfer(config)
    run_directory = tmp_path / "study/runs/source_only/seed0"
    model_time = (run_directory / "model/model.safetensors").stat().st_mtime_ns

    content = json.loads(test_file.read_text())
    content["images"] = content["images"][:5]
    content["annotations"] = [box for box in content["annotations"] if box["image_id"] <= 5]
    test_file.write_text(json.dumps(content))
    transfer(config)
    metrics = json.loads((run_directory / "metrics.json").read_text())
    assert metrics["test"][str(test_file)]["images"] == 5
    assert (run_directory / "model/model.safetensors").stat().st_mtime_ns == model_time

    move_first_box(data_root / "clear/train/labels.json")
    with pytest.raises(UserError, match=r"before the content of DATASETS\.TRAIN changed"):
        transfer(config)
    (run_directory / "notes.txt").write_text("user")
    transfer(config, overwrite=True)
    assert (run_directory / "model/model.safetensors").stat().st_mtime_ns > model_time
    assert (run_directory / "notes.txt").read_text() == "user"


def test_stream_resumes_after_images_are_appended_but_not_replaced(toy_data, tmp_path):
    train(toy_config(toy_data, tmp_path / "start", {"SOLVER.MAX_ITER": 1}))
    image_directory = shutil.copytree(toy_data / "fog/val/images", tmp_path / "stills")
    arguments = tmp_path / "start", image_directory, tmp_path / "stream"
    assert stream(*arguments)["frames"] == 12
    shutil.copyfile(image_directory / "000012.jpg", image_directory / "000013.jpg")
    assert stream(*arguments, resume=True)["frames"] == 13
    replace_image(image_directory / "000013.jpg")
    with pytest.raises(UserError, match="the content of INPUT has changed"):
        stream(*arguments, resume=True)


def test_video_fingerprint_follows_content_and_allows_appending(toy_data, tmp_path):
    def compute_fingerprint(variant, earlier="", appended=b""):
        video = tmp_path / "video.mp4"
        video.write_bytes((toy_data / variant / "val/video.mp4").read_bytes() + appended)
        return compute_source_fingerprint(open_source(video), earlier)

    original = compute_fingerprint("fog")
    assert compute_fingerprint("fog", original, appended=bytes(100)) == original
    assert compute_fingerprint("night", original) != original


def test_model_digest_follows_weights_and_ignores_other_results(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/model.safetensors").write_text("a")
    original = compute_model_digest(tmp_path)
    (tmp_path / "metrics.json").write_text("{}")
    assert compute_model_digest(tmp_path) == original
    (tmp_path / "model/model.safetensors").write_text("b")
    assert compute_model_digest(tmp_path) != original


def test_model_digest_follows_weights_of_torchvision_export(tmp_path):
    (tmp_path / "detector.json").write_text("{}")
    (tmp_path / "model.pth").write_text("a")
    original = compute_model_digest(tmp_path)
    (tmp_path / "model.pth").write_text("b")
    assert compute_model_digest(tmp_path) != original


def test_run_reports_test_images_that_are_copies_of_training_images(data_root, tmp_path, caplog):
    for name in "000001.jpg", "000002.jpg":
        shutil.copyfile(data_root / "fog/train/images" / name, data_root / "fog/val/images" / name)
    settings = {"ADAPT.DA_FASTER": "{}", "DATASETS.TEST": data_root / "fog/val/labels.json"}
    metrics = train(toy_config(data_root, tmp_path / "run", settings | {"SOLVER.MAX_ITER": 1}))
    [problem] = metrics["data_problems"]
    assert problem.startswith("DATASETS.UNLABELED and DATASETS.TEST overlap: 2 of the latter's 12")
    assert problem in caplog.text
    assert "DATASETS.TEST overlap" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize(("split", "expected"), [("val", ["12 of the latter's 12"]), ("train", [])])
def test_run_reports_test_images_that_are_frames_of_target_video(
    toy_data, tmp_path, split, expected
):
    settings = {
        "ADAPT.DA_FASTER": "{}",
        "DATASETS.UNLABELED": toy_data / "fog" / split / "video.mp4",
        "DATASETS.TEST": toy_data / "fog/val/labels.json",
        "SOLVER.MAX_ITER": 1,
    }
    problems = train(toy_config(toy_data, tmp_path, settings))["data_problems"]
    assert [problem.partition(": ")[2].partition(" images")[0] for problem in problems] == expected
