"""The SYNTHIA reader, and the cache of boxes computed from masks."""

import os
import shutil

import numpy as np

from tests.data.formats.utilities import assert_matches_scene, assert_refused, get_box_set
from tests.helpers import layouts
from tests.helpers.layouts import create_mask, write_image
from vda.data import masks
from vda.data.formats import read_labelled


def test_pixels_are_grouped_by_class_and_instance(root):
    regions = [
        ((0, 0, 20, 40), (0, 300, 17)),
        ((0, 40, 30, 60), (0, 300, 12)),  # below its rider, with the same instance id
        ((40, 0, 50, 20), (0, 5, 8)),
        ((60, 0, 70, 20), (0, 5, 8)),  # the same car, on the other side of a pole
        ((80, 0, 100, 20), (0, 0, 10)),
        ((110, 0, 114, 4), (0, 6, 10)),
        ((0, 70, 9, 79), (0, 7, 8)),
        ((159, 119, 160, 120), (0, 7, 8)),  # a stray pixel
    ]
    write_image(
        layouts.write_synthia(root / "rand") / "GT/LABELS/0000001.png", create_mask(regions, 3)
    )
    expected_common = {
        ("car", 40, 0, 70, 20, False),
        ("person", 80, 0, 100, 20, True),
        ("person", 110, 0, 114, 4, True),
        ("car", 0, 70, 160, 120, True),
    }
    expected_rand_only = {("rider", 0, 0, 20, 40, False), ("motorcycle", 0, 40, 30, 60, False)}
    assert get_box_set(read_labelled(root / "rand"), 1) == expected_common | expected_rand_only
    view = "Stereo_Left/Omni_B"
    mask = layouts.write_synthia(root / "seqs", view) / "GT/LABELS" / view / "0000001.png"
    write_image(mask, create_mask(regions, 3))
    assert get_box_set(read_labelled(root / "seqs"), 1) == expected_common
    write_image(mask, create_mask(regions, 3).astype(np.uint8))
    assert_refused(root / "seqs", "0000001.png: expected a 16-bit mask")


def test_derived_masks_are_skipped(root):
    mask = np.zeros((120, 160), np.uint8)
    write_image(layouts.write_synthia(root) / "GT/LABELS/0000000_labelTrainIds.png", mask)
    dataset = read_labelled(root)
    assert dataset.count_boxes_by_class()["car"] == 3 and "skipped 1 derived" in dataset.problems[0]


def test_mask_cache_detects_changes_and_tolerates_corruption(
    root, cache_directory, monkeypatch, caplog
):
    decoded = []

    def record_and_read_mask(file, channels):
        decoded.append(file)
        return masks.read_mask(file, channels)

    monkeypatch.setattr("vda.data.formats.synthia.read_mask", record_and_read_mask)
    original_files = sorted(layouts.write_synthia(root).rglob("*"))
    for _ in range(2):
        assert_matches_scene(read_labelled(root))
    assert len(decoded) == 3 and sorted(root.rglob("*")) == original_files

    mask = root / "GT/LABELS/0000001.png"
    status = mask.stat()
    write_image(mask, create_mask([((5, 5, 30, 30), (0, 1, 19))], 3))
    os.utime(mask, ns=(status.st_atime_ns, status.st_mtime_ns))
    expected = {("bus", 5, 5, 30, 30, False)}
    assert get_box_set(read_labelled(root), 1) == expected and len(decoded) == 4
    next(cache_directory.rglob("*.json")).write_text("{")
    assert get_box_set(read_labelled(root), 1) == expected and len(decoded) == 7
    shutil.rmtree(cache_directory)
    cache_directory.write_text("not a directory")
    assert get_box_set(read_labelled(root), 1) == expected and "Set XDG_CACHE_HOME" in caplog.text
