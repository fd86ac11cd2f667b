"""Fuzz tests: corrupt input to any of vda's parsers gives a result or a UserError."""

import io
import os
import random
import re
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from tests.helpers import layouts
from tests.helpers.support import ROOT, tiny_detector
from vda.data.formats import coco, read_labelled
from vda.data.frames import parse_frame_range
from vda.data.images import read_image, read_image_size
from vda.data.samples import read_samples
from vda.detection.config import TrainConfig
from vda.detection.detectors import load_detector
from vda.errors import UserError
from vda.evaluation.average_precision import evaluate
from vda.evaluation.tracking import evaluate_tracks
from vda.video.tracking.files import track

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 25))  # mutations per file
NUMBER_TOKENS = b"0", b"-1", b"0.5", b"1e308", b"-1e30", b"9" * 30, b"99999999"
NON_FINITE_TOKENS = b"nan", b"NaN", b"inf"
JSON_TOKENS = b"null", b"true", b"[]", b"{}", b'""', b"[1]"
TEXT_TOKENS = b"x", b"\xff", b"\0", b"\n", b"%", "²".encode()
REPLACEMENT_TOKENS = b"", *NUMBER_TOKENS, *NON_FINITE_TOKENS, *JSON_TOKENS, *TEXT_TOKENS

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def mutate_bytes(content, rng):
    """Return `content` with one random mutation. Half of the mutations replace a token."""
    offset = rng.randrange(len(content) + 1)
    tokens = list(re.finditer(rb'"[^"]*"|\[[^][]*\]|[\w.+-]+', content))
    lines = content.splitlines(keepends=True) or [b""]
    line_index = rng.randrange(len(lines))
    match rng.randrange(8):
        case 0:  # truncate
            return content[:offset]
        case 1:  # replace a byte
            return content[:offset] + rng.randbytes(1) + content[offset + 1 :]
        case 2:  # delete a line
            return b"".join(lines[:line_index] + lines[line_index + 1 :])
        case 3:  # duplicate a line
            return b"".join(lines[: line_index + 1] + lines[line_index:])
    start, end = rng.choice(tokens).span() if tokens else (offset, offset)
    return content[:start] + rng.choice(REPLACEMENT_TOKENS) + content[end:]


def fuzz_file(file, read, rounds=ROUNDS):
    """Call `read` on `rounds` mutations of `file`. It may raise only UserError."""
    read()
    original, rng = file.read_bytes(), random.Random(0)
    for _ in range(rounds):
        file.write_bytes(content := mutate_bytes(original, rng))
        try:
            with suppress(UserError):
                read()
        except Exception as error:
            error.add_note(f"{file.name}: {content[:1500]!r}")
            raise
    file.write_bytes(original)


def write_coco(root):
    coco.write_dataset(read_labelled(layouts.write_kitti_object(root)), root / "labels.json")
    return root / "labels.json"


@pytest.mark.parametrize(
    "layout", [*layouts.LAYOUTS, write_coco], ids=lambda layout: layout.__name__
)
def test_corrupt_labels_are_handled(layout, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    path = layout(tmp_path / "set")

    def read():
        boxes = read_labelled(path).boxes
        assert np.isfinite(boxes).all() and (boxes[:, 2:] > boxes[:, :2]).all()

    files = sorted(path.rglob("*.*"), reverse=True) if path.is_dir() else [path]
    # One label file or mask of each kind, where files of one kind differ only in their digits.
    file_by_kind = {
        re.sub(r"\d", "", str(file)): file
        for file in files
        if file.is_file()
        and (file.suffix not in (".jpg", ".png") or re.search("LAB|gtF", str(file)))
    }
    for file in file_by_kind.values():
        fuzz_file(file, read, ROUNDS * (4 if file.suffix == ".json" else 1))


def test_corrupt_detections_and_tracks_are_handled(tmp_path):
    labels = layouts.write_mot(tmp_path / "set") / "train/MOT17-02-FRCNN"
    rows = (labels / "gt/gt.txt").read_text().replace(",1,3,1", ",0.9,1,-1,-1").splitlines()
    file = layouts.write_lines(tmp_path / "detections.txt", *rows)
    fuzz_file(file, lambda: evaluate(labels, file, classes=["car"]), 4 * ROUNDS)
    fuzz_file(file, lambda: evaluate_tracks(labels, file, classes=["car"]), 4 * ROUNDS)
    fuzz_file(file, lambda: track(file, tmp_path / "out", overwrite=True), 4 * ROUNDS)


@pytest.mark.parametrize("format", ["png", "jpeg", "bmp"])
def test_corrupt_image_headers_are_handled(tmp_path, format):
    exif, encoded = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.new("RGB", (6, 4)).save(encoded, format, exif=exif)
    (file := tmp_path / f"image.{format}").write_bytes(encoded.getvalue())
    fuzz_file(file, lambda: (read_image_size(file), read_image(file)), 8 * ROUNDS)


def test_corrupt_sample_files_are_handled(tmp_path):
    arrays = {"X": np.eye(2), "y": np.arange(2)}
    np.savez_compressed(tmp_path / "rows.npz", **arrays)
    savemat(tmp_path / "rows.mat", arrays, do_compression=True)
    layouts.write_lines(tmp_path / "rows.csv", "id,a,b,label", "p,1,2,cat", '"q",3.5,4,dog')
    for file in tmp_path.iterdir():
        fuzz_file(file, lambda file=file: read_samples(file), 4 * ROUNDS)


def test_corrupt_configs_are_handled(tmp_path):
    file = tmp_path / "config.yaml"
    text = (ROOT / "configs/demo/source_only.yaml").read_text()
    file.write_text(text.replace("../base/small_faster_rcnn", "base/laptop_budget"))
    fuzz_file(file, lambda: TrainConfig.load(file), 2 * ROUNDS)


def test_corrupt_model_metadata_is_handled(tmp_path):
    tiny_detector().save(tmp_path / "model")
    fuzz_file(tmp_path / "model/model.json", lambda: load_detector(tmp_path / "model", "cpu"))


def test_corrupt_selections_and_frame_ranges_are_handled(tmp_path):
    root, file = layouts.write_vkitti2(tmp_path / "set"), tmp_path / "argument"

    def read_argument():
        return file.read_bytes().decode(errors="ignore").replace("\0", "")

    file.write_text("scene=1&variant=clone,clone&camera!=1")
    fuzz_file(file, lambda: read_labelled(f"{root}?{read_argument()}"), 4 * ROUNDS)
    file.write_text("3:40:2")
    fuzz_file(file, lambda: len(parse_frame_range(read_argument())), 4 * ROUNDS)
