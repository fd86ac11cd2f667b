"""Every command that writes, on a full disk, in a locked directory, and with markup in names."""

import csv
import resource
import shutil
from contextlib import contextmanager

import numpy as np
import pytest

from tests.helpers.support import TOY_CONFIG, edited_labels, toy_settings
from vda.data.rows import RowWriter
from vda.errors import UserError
from vda.outputs import PARTIAL_SUFFIX, OutputDirectory

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")

DIRECTORY_COMMANDS = (
    "train",
    "transfer",
    "detect",
    "detect video",
    "adapt",
    "stream",
    "track",
    "classify",
)
COMMANDS = *DIRECTORY_COMMANDS, "export", "convert", "inspect", "select", "generate"
MARKUP = '=<img src=x onerror="f()">$^$'


@contextmanager
def limit_file_size(size):
    """Simulate a full disk: no file can grow past `size` bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def arguments(toy_data, trained_run, tmp_path):
    val, rows = toy_data / "clear/val", tmp_path / "rows.npz"
    np.savez(rows, X=np.random.default_rng(0).random((60, 3)), y=np.arange(60) % 2)

    def build_arguments(name, output):
        training = "--config-file", TOY_CONFIG
        target = {"DATASETS.UNLABELED": val / "images", "STUDY.SEEDS": 0}
        return {
            "train": ["train", *training, *toy_settings(toy_data, output)],
            "transfer": ["transfer", *training, *toy_settings(toy_data, output, target)],
            "detect": ["detect", trained_run, val / "images", "--output", output],
            "detect video": [
                "detect",
                trained_run,
                val / "video.mp4",
                "--track",
                "--output",
                output,
            ],
            "adapt": [
                "adapt",
                trained_run,
                val / "video.mp4",
                "--effort",
                0.01,
                "--output",
                output,
            ],
            "stream": ["stream", trained_run, val / "video.mp4", "--output", output],
            "track": ["track", val / "gt.txt", "--output", output],
            "classify": ["classify", "--source", rows, "--target", rows, "--output", output],
            "export": ["export", trained_run, "--format", "torchvision", "--output", output],
            "convert": ["data", "convert", val / "labels.json", "--output", output / "labels.json"],
            "inspect": ["data", "inspect", val / "labels.json", "--output", output / "sheet.jpg"],
            "select": [
                "data",
                "select",
                trained_run,
                val / "images",
                "--output",
                output / "list.txt",
            ],
            "generate": ["data", "generate", "--frames", 2, "--output", output],
        }[name]

    return build_arguments


@pytest.mark.parametrize("size", [40, 3000])
@pytest.mark.parametrize("name", COMMANDS)
def test_full_disk_error_names_output_and_leaves_no_partial_file(
    run_cli, arguments, tmp_path, name, size
):
    output = tmp_path / "out"
    with limit_file_size(size):
        message, _ = run_cli(*arguments(name, output))
    if message or size < 100:
        assert "File too large" in message and str(output) in message
    assert not list(tmp_path.rglob(f"*{PARTIAL_SUFFIX}"))


@pytest.mark.parametrize("name", COMMANDS)
def test_unwritable_output_error_names_path(run_cli, arguments, tmp_path, name):
    (tmp_path / "file").write_text("mine")
    message, _ = run_cli(*arguments(name, tmp_path / "file/out"))
    assert str(tmp_path / "file/out") in message and ": cannot write: " in message


@pytest.mark.parametrize("name", DIRECTORY_COMMANDS)
def test_locked_output_directory_is_refused_unchanged(run_cli, arguments, tmp_path, name):
    with OutputDirectory(output := tmp_path / "out").lock():
        assert "in use by another run" in run_cli(*arguments(name, output), "--overwrite")[0]
        assert [path.name for path in output.iterdir()] == [".vda.lock"]


def test_lock_removes_partial_files_of_killed_run(tmp_path):
    for name in f".checkpoint.pt.7{PARTIAL_SUFFIX}", ".notes":
        (tmp_path / name).write_text("")
    with OutputDirectory(tmp_path).lock():
        assert {path.name for path in tmp_path.iterdir()} == {".vda.lock", ".notes"}


def test_row_writer_keeps_whole_frames_on_full_disk(tmp_path):
    with limit_file_size(1000), RowWriter(tmp_path / "rows.txt") as rows, pytest.raises(UserError):
        for frame in range(1, 100):
            rows.write(frame, np.ones((7, 4)), np.ones(7), np.zeros(7, int))
    assert np.loadtxt(tmp_path / "rows.txt", delimiter=",").shape == (21, 10)


def test_markup_in_names_is_escaped_in_reports_and_tables(run_cli, toy_data, tmp_path):
    def rename(content):
        content["categories"][0]["name"] = MARKUP

    val, output = toy_data / "clear/val", tmp_path / "out"
    labels = edited_labels(val / "labels.json", tmp_path / f"{MARKUP}.json", rename)
    video = shutil.copy(val / "video.mp4", tmp_path / f"{MARKUP}.mp4")
    for class_name in MARKUP, "plain":
        shutil.copytree(val / "images", tmp_path / "classes" / class_name)
    data = {"DATASETS.TRAIN": labels, "DATASETS.TEST": labels, "DATASETS.UNLABELED": labels}
    settings = toy_settings(toy_data, output / "study", data | {"STUDY.SEEDS": 0})
    model, classes = output / "study/runs/source_only/seed0", tmp_path / "classes"
    deep = "--method", "dann", "--backbone", "digits", "--set", "SOLVER.MAX_ITER=2"
    small = "--set", "MODEL.IMAGE_SIZE=28"
    for command_line in (
        ["transfer", "--config-file", TOY_CONFIG, *settings],
        ["adapt", model, video, "--effort", 0.01, "--output", output / "adapt"],
        ["stream", model, video, "--output", output / "stream"],
        [
            "classify",
            "--source",
            classes,
            "--target",
            classes,
            *deep,
            *small,
            "--output",
            output / "c",
        ],
    ):
        assert run_cli(*command_line)[0] == 0
    pages = [page.read_text() for page in output.rglob("report.html")]
    assert len(pages) == 5
    assert all("&lt;img src=x" in page and "<img src=x" not in page for page in pages)
    with (output / "c/predictions.csv").open() as table:
        cells = [cell for row in csv.reader(table) for cell in row]
    assert any(MARKUP in cell for cell in cells) and not any(cell[0] == "=" for cell in cells)
