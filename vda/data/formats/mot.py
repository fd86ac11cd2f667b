"""The MOTChallenge dataset format: comma-separated rows with one-based frames and coordinates."""

import configparser
import re
from pathlib import Path

import numpy as np

from vda.data.dataset import DatasetBuilder
from vda.data.decoding.address import make_file_address
from vda.data.decoding.probing import probe_video, read_frame_timestamps
from vda.data.decoding.suffixes import is_video
from vda.data.documents import read_lines, read_nonblank_lines, read_text_prefix
from vda.data.formats.base import (
    MAX_FRAMES,
    Format,
    Part,
    add_frames,
    find_text_file,
    glob_visible,
    parse_frame_number,
)
from vda.data.formats.mot_rows import Rows as Rows
from vda.data.formats.mot_rows import read_rows as read_rows
from vda.data.images import IMAGE_SUFFIXES, index_files_by_stem
from vda.data.numeric_table import ROW_START
from vda.data.segments import list_segments
from vda.data.selection import Selection
from vda.errors import UserError, convert_to_user_error

PEDESTRIAN, NON_MOTORISED_VEHICLE = 1, 6
CLASSES = {
    PEDESTRIAN: "pedestrian",
    3: "car",
    4: "bicycle",
    5: "motorbike",
    NON_MOTORISED_VEHICLE: "non-motorised vehicle",
    **dict.fromkeys((9, 10, 11), "occluder"),
}
# Person on a vehicle, static person, distractor, reflection and crowd. They are ignore regions:
# neither a false positive when detected, nor a false negative when missed.
DISTRACTOR_CLASSES = 2, 7, 8, 12, 13
MIN_VISIBILITY = 0.25  # the default of `?min_visibility=`; less visible boxes are ignored
BENCHMARK_NAME_PATTERN = re.compile(r"MOT(16|17|20)-\d")  # sequences with the classes above


def _find_parts(path: Path) -> list[Part]:
    """Return one part per sequence in `path`: a label file, a sequence or a dataset root."""
    if path.is_file():
        is_mot_file = path.suffix.lower() == ".txt" and (
            path.stem == "gt" or _has_rows(path) or bool(list_segments(path))
        )
        return [_make_part(_get_sequence_directory(path.parent), path)] if is_mot_file else []
    if find_text_file(path, "gt").is_file() and _list_videos(path):
        return [_make_part(path, find_text_file(path, "gt"))]
    patterns = [
        f"{prefix}{marker}"
        for prefix in ("", "*/", "train/*/", "val/*/", "test/*/")
        for marker in ("seqinfo.ini", "gt/gt.[tT][xX][tT]")
    ]
    marker_files = glob_visible(_get_sequence_directory(path), *patterns)
    directories = sorted({_get_sequence_directory(file.parent) for file in marker_files})
    return [
        _make_part(directory, find_text_file(directory / "gt", "gt")) for directory in directories
    ]


def _has_rows(path: Path) -> bool:
    """Return whether the first line of `path` is a row, or a header above one."""
    text = read_text_prefix(path)
    if header := re.match(r"(.*\W)?frame.*\n", text, re.IGNORECASE):
        text = text[header.end() :].lstrip()
    row = ROW_START.match(text)
    # Other formats, such as KITTI tracking, may be separated by tabs too.
    return bool(row and (header or row[1] != "\t"))


def _get_sequence_directory(directory: Path) -> Path:
    return directory.parent if directory.name in ("img1", "gt", "det") else directory


def _make_part(directory: Path, labels_path: Path) -> Part:
    tags = {}
    if directory.parent.name in ("train", "val", "test"):
        tags["split"] = directory.parent.name
    # MOT17 contains each sequence three times, once per public detector.
    if match := re.fullmatch("(.+)-(DPM|FRCNN|SDP)", directory.name):
        tags["sequence"], tags["detector"] = match.groups()
    else:
        tags["sequence"] = directory.name
    default_images = directory / _read_sequence_info(directory).get("imdir", "img1")
    images = next(filter(Path.is_dir, (default_images, directory / "images")), default_images)
    return Part(images, labels_path, tags, directory / "seqinfo.ini")


def _read_sequence_info(directory: Path) -> dict[str, str]:
    """Return the non-empty values of `directory`/seqinfo.ini by lower-case key, if it exists."""
    path = directory / "seqinfo.ini"
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=("#", ";"))
    if path.is_file():
        with convert_to_user_error(path, "cannot read", configparser.Error):
            parser.read_file(map(str.strip, read_lines(path)), path.name)
    items = (item for section in parser.sections() for item in parser[section].items())
    return {key: value.strip('"') for key, value in items if value}


def locate_sequence_images(directory: Path) -> tuple[Path, float | None]:
    """Return the image directory and the frame rate in the seqinfo.ini of a sequence `directory`.

    The defaults, also for a directory that is not a sequence, are `directory` and None.
    """
    sequence_directory = _get_sequence_directory(directory)
    info = _read_sequence_info(sequence_directory)
    images = sequence_directory / info.get("imdir", "img1")
    info_path = sequence_directory / "seqinfo.ini"
    with convert_to_user_error(info_path, "cannot read the frame rate", ValueError):
        frame_rate = float(info.get("framerate", 0))
    image_directory = images if info and images.is_dir() else directory
    return image_directory, frame_rate if 0 < frame_rate < np.inf else None


def _list_videos(directory: Path) -> list[Path]:
    return list(filter(is_video, glob_visible(directory, "*")))


def _read_length_and_size(part: Part) -> tuple[int, tuple[int, int] | None]:
    """Return the frame count and (width, height) from seqinfo.ini or a video, or 0 and None."""
    assert part.description
    directory = part.description.parent
    info = _read_sequence_info(directory)
    if not info and not part.images.is_dir() and len(videos := _list_videos(directory)) == 1:
        address = make_file_address(videos[0])
        video_info = probe_video(address)
        return len(read_frame_timestamps(address, video_info)), video_info.frame_size
    with convert_to_user_error(part.description, "cannot read", ValueError):
        frame_count, width, height = (
            int(info.get(key, 0)) for key in ("seqlength", "imwidth", "imheight")
        )
        if not all(0 <= value < MAX_FRAMES for value in (frame_count, width, height)):
            raise ValueError(f"its length and size must be from 0 to {MAX_FRAMES:,}")
    return frame_count, (width, height) if width and height else None


def get_classes(part: Part, rows: Rows) -> tuple[dict[int, str], tuple[int, ...]]:
    """Return the class names by number for `rows`, the ground truth of `part`, and the distractors.

    Distractors are the class numbers that are read as ignored pedestrians. A labels.txt beside the
    ground truth, as CVAT writes, replaces MOTChallenge's classes and has no distractors.
    """
    path = find_text_file(part.labels.parent, "labels")
    if (
        path.is_file()
        and path != part.labels
        and not _has_rows(path)
        and (names := read_nonblank_lines(path))
    ):
        if blank_lines := set(range(1, max(names))) - names.keys():
            raise UserError(f"{path}:{min(blank_lines)}: is blank, so class numbers are ambiguous")
        is_named = np.isin(rows.classes, list(names)) & (rows.has_classes or len(names) == 1)
        rows.table.require(is_named, f"expected a class from 1 to {len(names)}, a line of {path}")
        return names, ()
    distractors: tuple[int, ...] = DISTRACTOR_CLASSES
    if part.tags["sequence"].startswith("MOT20"):
        distractors += (NON_MOTORISED_VEHICLE,)
    standard_classes = [*CLASSES, *DISTRACTOR_CLASSES]
    if (
        not BENCHMARK_NAME_PATTERN.match(part.tags["sequence"])
        and np.isin(rows.classes, standard_classes).any()
    ):
        # The benchmark flags every distractor 0, and has no other class numbers.
        rows.table.require(
            (rows.scores == 0) | np.isin(rows.classes, list(CLASSES)),
            "MOTChallenge never scores this class, so the class numbers are ambiguous. "
            f"Name classes 1, 2, ... on the lines of {path}",
        )
    numbers = np.unique(rows.classes).tolist()
    return {number: CLASSES.get(number, f"class {number}") for number in numbers}, distractors


def _get_frame_range(builder: DatasetBuilder, rows: Rows, frame_count: int) -> range:
    """Return the frame numbers that become images of the dataset even if they have no row."""
    if rows.frames.max(initial=0) < MAX_FRAMES:
        return range(1, frame_count + 1)
    first = int(rows.frames.min())
    rows.table.require(
        rows.frames < first + MAX_FRAMES,
        f"the frame must be within {MAX_FRAMES:,} of the first, {first}, to be read as an image",
    )
    location = rows.table.where(rows.frames.argmin())
    builder.report("left out {} frames before the first row", [location], first - 1)
    return range(first, frame_count + 1)


def _read_part(builder: DatasetBuilder, part: Part, selection: Selection) -> None:
    rows = read_rows(part.labels)
    frame_count, size = _read_length_and_size(part)
    frame_range = _get_frame_range(builder, rows, frame_count)
    # Frame 1 is the first image, also where the images are numbered from 0.
    offset = int(0 in map(parse_frame_number, index_files_by_stem(part.images, IMAGE_SUFFIXES)))
    image_numbers = range(frame_range.start - offset, frame_range.stop - offset)
    images = add_frames(
        builder, part.images, "{:06}.jpg", rows.frames - offset, image_numbers, size
    )
    # Detections and tracker output keep their scores and class numbers.
    if rows.has_scores and ((rows.tracks == -1).all() or part.labels.stem != "gt"):
        labels = builder.register_classes(f"class {number}" for number in rows.classes.tolist())
        builder.add_boxes(images, labels, rows.boxes, scores=rows.scores, where=rows.table.where)
        return
    names, distractors = get_classes(part, rows)
    if not distractors:
        builder.register_classes(
            names.values()
        )  # in the order of labels.txt, with or without boxes
    is_distractor = np.isin(rows.classes, distractors)
    numbers = np.where(is_distractor, PEDESTRIAN, rows.classes).tolist()
    is_occluded = rows.visibility < selection.get_number("min_visibility", MIN_VISIBILITY)
    labels = builder.register_classes(map((CLASSES | names).__getitem__, numbers))
    ignored = is_distractor | is_occluded | (rows.scores == 0)
    builder.add_boxes(images, labels, rows.boxes, ignored, where=rows.table.where)


FORMAT = Format(
    "MOTChallenge",
    _find_parts,
    _read_part,
    defaults={"detector": ("FRCNN", "SDP")},
    keys=("min_visibility",),
)
