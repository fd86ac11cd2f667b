"""Virtual KITTI 1.3.1 and 2, with their archives merged or unpacked side by side."""

import re
from pathlib import Path

import numpy as np

from vda.data.dataset import DatasetBuilder
from vda.data.formats.base import (
    MAX_FRAMES,
    Format,
    Part,
    add_frames,
    filter_parts_by_path,
    find_dataset_root,
    find_text_file,
    glob_visible,
)
from vda.data.formats.kitti import compute_difficulty_levels
from vda.data.selection import Selection
from vda.data.tables import read_table

IMAGE_SIZE = 1242, 375
# Version 2 has no DontCare label. These empirical limits approximate that of version 1.
MIN_HEIGHT = 25  # pixels
MIN_OCCUPANCY = 0.4  # fraction of the box that the object's visible pixels fill

_V1_SEQUENCE_NAME = re.compile(
    r"(?P<scene>\d{4})_(?P<variant>clone|fog|morning|overcast|rain|sunset|(15|30)-deg-(left|right))"
)


def _find_v1_parts(path: Path) -> list[Part]:
    """Return a part for each scene and variant."""
    root = find_dataset_root(path, r"vkitti_1[\d.]*_(rgb|motgt)")
    if root == path:
        root = find_dataset_root(path, r"\d{4}(_.+\.(txt|TXT))?")
    image_root = _find_archive_directory(root, "vkitti_1*_rgb")
    label_root = _find_archive_directory(root, "vkitti_1*_motgt")
    names = {file.stem for file in glob_visible(label_root, "[0-9]*_*.[tT][xX][tT]")}
    if names or image_root != root:  # a directory such as 0001/fog alone is not enough evidence
        directories = glob_visible(image_root, "[0-9]*/*")
        names |= {f"{directory.parent.name}_{directory.name}" for directory in directories}
    parts = []
    for name in sorted(names):
        if match := _V1_SEQUENCE_NAME.fullmatch(name):
            image_directory = image_root / match["scene"] / match["variant"]
            parts.append(Part(image_directory, find_text_file(label_root, name), match.groupdict()))
    return filter_parts_by_path(path, parts)


def _read_v1_part(builder: DatasetBuilder, part: Part, selection: Selection) -> None:
    table = read_table(part.labels)
    # A DontCare row has its true class in orig_label.
    frame_column, label_column, class_column, *value_columns = table.pop_header(
        "frame", "label", "orig_label", "l", "t", "r", "b", "occluded", "truncr"
    )
    frame_numbers = table.parse_integers(frame_column, "the frame", range(MAX_FRAMES))
    values = table.parse_floats(*value_columns)
    boxes, occlusion, truncation = values[:, :4], values[:, 4], values[:, 5]
    builder.add_boxes(
        add_frames(builder, part.images, "{:05}.png", frame_numbers, default_size=IMAGE_SIZE),
        builder.register_classes(table.get_strings(class_column)),
        boxes,
        ignored=[name.lower() == "dontcare" for name in table.get_strings(label_column)],
        levels=compute_difficulty_levels(occlusion, truncation),
        where=table.get_location,
    )


def _find_v2_parts(path: Path) -> list[Part]:
    """Return a part for each scene, variant and camera."""
    root = find_dataset_root(find_dataset_root(path, r"Scene\d\d"), r"vkitti_2[\d.]*_(rgb|textgt)")
    image_root = _find_archive_directory(root, "vkitti_2*_rgb")
    label_root = _find_archive_directory(root, "vkitti_2*_textgt")
    directories = [rgb.parents[1] for rgb in glob_visible(image_root, "Scene*/*/frames/rgb")]
    directories += [file.parent for file in glob_visible(label_root, "Scene*/*/bbox.[tT][xX][tT]")]
    parts = [
        Part(
            image_root / scene / variant / f"frames/rgb/Camera_{camera}",
            find_text_file(label_root / scene / variant, "bbox"),
            {"scene": scene, "variant": variant, "camera": camera},
        )
        for scene, variant in sorted({directory.parts[-2:] for directory in directories})
        for camera in ("0", "1")
    ]
    return filter_parts_by_path(path, parts)


def _read_v2_part(builder: DatasetBuilder, part: Part, selection: Selection) -> None:
    info_file = find_text_file(part.labels.parent, "info")
    class_by_track = _read_track_classes(info_file)
    table = read_table(part.labels)
    frame_column, *value_columns = table.pop_header(
        "frame", "cameraID", "trackID", "occupancy_ratio", "left", "top", "right", "bottom"
    )
    values = table.parse_floats(*value_columns)
    cameras, track_ids, occupancy, boxes = values[:, 0], values[:, 1], values[:, 2], values[:, 3:]
    table.require_rows(np.isin(cameras, (0, 1)), "the camera must be 0 or 1")
    table.require_rows(np.isin(track_ids, list(class_by_track)), f"{info_file} lacks its track")

    rows = np.flatnonzero(cameras == int(part.tags["camera"]))
    frame_numbers = table.parse_integers(frame_column, "the frame", range(MAX_FRAMES))[rows]
    track_ids, occupancy, boxes = track_ids[rows], occupancy[rows], boxes[rows]
    is_small = boxes[:, 3] - boxes[:, 1] < selection.get_number("min_height", MIN_HEIGHT)
    is_occluded = occupancy <= selection.get_number("min_occupancy", MIN_OCCUPANCY)
    builder.add_boxes(
        add_frames(builder, part.images, "rgb_{:05}.jpg", frame_numbers, default_size=IMAGE_SIZE),
        builder.register_classes(class_by_track[track_id] for track_id in track_ids.tolist()),
        boxes,
        ignored=is_small | is_occluded,
        where=lambda row: table.get_location(rows[row]),
    )


def _read_track_classes(info_file: Path) -> dict[float, str]:
    table = read_table(info_file)
    track_column, label_column = table.pop_header("trackID", "label")
    track_ids = table.parse_floats(track_column)[:, 0].tolist()
    return dict(zip(track_ids, table.get_strings(label_column), strict=True))


def _find_archive_directory(root: Path, pattern: str) -> Path:
    """Return the subdirectory that matches `pattern`, or `root` if the archives were merged."""
    return next(filter(Path.is_dir, glob_visible(root, pattern)), root)


VERSION_1 = Format("Virtual KITTI 1", _find_v1_parts, _read_v1_part)
VERSION_2 = Format(
    "Virtual KITTI 2",
    _find_v2_parts,
    _read_v2_part,
    defaults={"camera": ("0",)},
    keys=("min_height", "min_occupancy"),
)
