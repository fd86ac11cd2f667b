"""BDD100K's detection and tracking labels of every release. Corners are inclusive."""

import re
from itertools import compress
from pathlib import Path
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct, field

from vda.data.dataset import UNKNOWN_SIZE, DatasetBuilder
from vda.data.documents import read_json, read_text_prefix
from vda.data.formats.base import (
    MAX_ROOT_DISTANCE,
    Format,
    Part,
    filter_parts_by_path,
    find_dataset_root,
    glob_visible,
    locate_images,
)
from vda.data.images import IMAGE_SUFFIXES, find_files, read_size_or_unknown
from vda.data.selection import Selection
from vda.errors import UserError

IMAGE_SIZE = 1280, 720
# Class names of the 2018 release, and their current equivalents.
OLD_NAMES = {"person": "pedestrian", "motor": "motorcycle", "bike": "bicycle"}
# Distractor classes, which become ignore regions of a scored class.
IGNORED_AS = {"other person": "pedestrian", "other vehicle": "car", "trailer": "truck"}
_CLASSES = {"rider", "bus", "train", "traffic light", "traffic sign", *OLD_NAMES.values()}
_CLASSES |= {*OLD_NAMES, *IGNORED_AS, *IGNORED_AS.values()}
_OFFICIAL_IMAGE_NAME = re.compile(r"[0-9a-f]{8}-[0-9a-f]{8}")
# Per-image attributes that a selection can filter by, and their standard values.
ATTRIBUTES = {
    "timeofday": ("daytime", "night", "dawn/dusk"),
    "weather": ("clear", "overcast", "partly cloudy", "rainy", "snowy", "foggy"),
    "scene": ("city street", "highway", "residential", "parking lot", "gas stations", "tunnel"),
}
# The label and image paths of each release, in order of preference. {} is the split.
RELEASES = {
    "det_20": ("labels/det_20/det_{}.json", "images/100k/{}"),
    "2018": ("labels/bdd100k_labels_images_{}.json", "images/100k/{}"),
    "per_image": ("labels/100k/{}", "images/100k/{}"),
    "box_track_20": ("labels/box_track_20/{}", "images/track/{}"),
}
# The `per_image` archives that unpack to 100k/SPLIT/, merged or side by side.
_FLAT_LAYOUTS = (("100k/{}", "100k/{}"), ("bdd100k_labels/100k/{}", "bdd100k_images_100k/100k/{}"))
_SPLITS = "train", "val", "test"
_JSON_GLOB = "*.[jJ][sS][oO][nN]"


class _Box(Struct, gc=False):
    x1: float
    y1: float
    x2: float
    y2: float


class _LabelAttributes(Struct, gc=False):
    crowd: bool | None = False
    ignored: bool | None = False
    old_crowd: bool | None = field(default=False, name="Crowd")


class _Label(Struct, gc=False):
    category: str
    box2d: _Box | None = None  # lanes and drivable areas have none
    attributes: _LabelAttributes | None = None
    score: float | None = None


class _Size(Struct, gc=False):
    width: Annotated[int, Meta(ge=0, lt=2**31)]
    height: Annotated[int, Meta(ge=0, lt=2**31)]


class _Frame(Struct, gc=False):
    """One image's record, or a top-level object with `frames`, in any release's schema."""

    name: str = ""
    video: str | None = field(default=None, name="videoName")
    old_video: str | None = field(default=None, name="video_name")
    attributes: dict[str, object] | None = None
    labels: list[_Label] | None = None
    objects: list[_Label] | None = None
    size: _Size | None = None
    frames: list["_Frame"] | None = None


def _find_parts(path: Path) -> list[Part]:
    return filter_parts_by_path(path, _find_official_parts(path)) or _find_standalone_parts(path)


def _find_official_parts(path: Path) -> list[Part]:
    """Return the parts of every release in the official layout that `path` points into."""
    root = find_dataset_root(path, "labels|images")
    if (root / "bdd100k/labels").is_dir() and glob_visible(root, "*/") == [root / "bdd100k"]:
        root /= "bdd100k"  # the archives unpack to this subdirectory
    parts = [
        part
        for release, layout in RELEASES.items()
        for part in _find_release_parts(root, release, *layout)
    ]
    flat_root = find_dataset_root(find_dataset_root(path, "100k"), "bdd100k_(labels|images_100k)")
    for directory in flat_root, flat_root / "bdd100k":
        for layout in _FLAT_LAYOUTS:
            parts = parts or _find_release_parts(directory, "per_image", *layout)
    return parts


def _find_release_parts(
    root: Path, release: str, label_template: str, image_template: str
) -> list[Part]:
    """Return the splits of `release`, or an empty list if none has labels.

    Unlabelled splits are included, so that selecting one does not fall back to another split.
    """
    parts = []
    for split in _SPLITS:
        label_path = root / label_template.format(split)
        if label_template == image_template and not any(label_path.glob(_JSON_GLOB)):
            label_path /= "*.json"  # does not exist, so the part is unlabelled
        tags = {"release": release, "split": split}
        parts.append(Part(root / image_template.format(split), label_path, tags))
    if not any(part.labelled for part in parts):
        return []
    return [part for part in parts if part.labelled or part.images.is_dir()]


def _find_standalone_parts(path: Path) -> list[Part]:
    """Return a part if `path`, a file or a directory of files, has BDD100K's schema."""
    first_file = next(iter(glob_visible(path, _JSON_GLOB)), path)
    if first_file.suffix.lower() != ".json" or not first_file.is_file():
        return []
    header = read_text_prefix(first_file)
    if path.is_dir():  # it may be an image directory with unrelated JSON files
        has_signature = '"box2d"' in header
    else:
        is_frame_list = bool(re.search(r'^\[|"frames"\s*:\s*\[', header))
        has_signature = is_frame_list and '"image_id"' not in header  # unlike COCO results
    return [Part(first_file.parent, path)] if has_signature else []


def _read_label_file(file: str) -> list[_Frame]:
    content = read_json(file, list[_Frame] | _Frame, "BDD100K labels")  # type: ignore[arg-type]
    if isinstance(content, list):
        frames = content
    elif content.name:  # the `per_image` release has one file for each image
        content.labels = [label for frame in content.frames or () for label in frame.objects or ()]
        frames = [content]
    else:
        frames = content.frames or []
    for index, frame in enumerate(frames):
        if not frame.name:
            raise UserError(f"{file}: cannot read as BDD100K labels: [{index}] has no name")
    return frames


def _read_frames(part: Part, selection: Selection) -> tuple[list[_Frame], list[str], list[bool]]:
    """Return every record of `part`, its image path, and whether `selection` includes it."""
    label_files = find_files(part.labels, {".json"}) or [str(part.labels)]
    frames = [frame for file in label_files for frame in _read_label_file(file)]
    videos = [frame.video or frame.old_video or "" for frame in frames]
    keep_mask = np.ones(len(frames), bool)
    for key, standard_values in ATTRIBUTES.items():
        values = [str((frame.attributes or {}).get(key, "undefined")) for frame in frames]
        # A standard value is valid in a query even if this part has no image with it.
        selected = selection.choose(key, [*values, *(standard_values if key in selection else ())])
        keep_mask &= np.isin(values, list(selected))
    if "video" in selection:
        keep_mask &= np.isin(videos, list(selection.choose("video", videos)))
    names = [_get_image_name(frame) for frame in frames]
    paths = [f"{video}/{name}".lstrip("/") for video, name in zip(videos, names, strict=True)]
    return frames, locate_images(_list_image_directories(part), paths, names), keep_mask.tolist()


def _get_image_name(frame: _Frame) -> str:
    name = frame.name.replace("\\", "/").rpartition("/")[2]
    return name if Path(name).suffix.lower() in IMAGE_SUFFIXES else f"{name}.jpg"


def _list_image_directories(part: Part) -> list[Path]:
    """Return candidate image directories: the standard one, then those of unpacked archives."""
    splits_in_path = re.findall("train|val|test", "/".join(part.labels.parts[-2:]))
    subdirectories = [
        f"{prefix}{subset}/{split}"
        for prefix in ("images/", "", "bdd100k/images/")
        for subset in ("100k", "track")
        for split in splits_in_path[-1:] or ("train", "val")
    ]
    ancestors = part.labels.parents[:MAX_ROOT_DISTANCE]
    others = [ancestor / name for ancestor in ancestors for name in subdirectories]
    return [part.images, part.images / "images", part.images / "data", *filter(Path.is_dir, others)]


def _list_images(part: Part, selection: Selection) -> list[str]:
    # Some images have no record, so the labels are read only to select by attribute or video.
    is_whole_split = "release" in part.tags and not any(key in selection for key in FORMAT.keys)
    if is_whole_split and (files := find_files(part.images, IMAGE_SUFFIXES)):
        return files
    _, files, keep_mask = _read_frames(part, selection)
    return list(compress(files, keep_mask))


def _read_part(builder: DatasetBuilder, part: Part, selection: Selection) -> None:
    frames, files, keep_mask = _read_frames(part, selection)
    if "release" in part.tags:
        files_without_record = set(find_files(part.images, IMAGE_SUFFIXES)) - set(files)
        builder.report("left out {} images that have no record", sorted(files_without_record))
    # Scalabel and FiftyOne write this format for other classes too, which keep their names.
    is_bdd100k = "release" in part.tags or _CLASSES.issuperset(
        label.category for frame in frames for label in frame.labels or () if label.box2d
    )
    old_names, ignored_as = (OLD_NAMES, IGNORED_AS) if is_bdd100k else ({}, {})
    for frame, file in compress(zip(frames, files, strict=True), keep_mask):
        size = _find_image_size(frame, file, part)
        image_index = builder.add_image(file, size)
        for label in frame.labels or ():
            if label.box2d:
                name = old_names.get(label.category, label.category)
                builder.add_box(
                    image_index,
                    ignored_as.get(name, name),
                    _convert_inclusive_box(label.box2d, size),
                    ignored=_is_crowd(label) or name in ignored_as,
                    score=np.nan if label.score is None else label.score,
                )


def _is_crowd(label: _Label) -> bool:
    flags = label.attributes
    return flags is not None and bool(flags.crowd or flags.old_crowd or flags.ignored)


def _convert_inclusive_box(box: _Box, image_size: tuple[int, int]) -> tuple[float, ...]:
    """Return `box` as x1 y1 x2 y2 with an exclusive bottom-right corner."""
    width, height = image_size
    # That corner often equals the image size already, which should not be reported as clipping.
    x2 = width if width - 1 < box.x2 <= width else box.x2 + 1
    y2 = height if height - 1 < box.y2 <= height else box.y2 + 1
    return box.x1, box.y1, x2, y2


def _find_image_size(frame: _Frame, file: str, part: Part) -> tuple[int, int]:
    """Return the stated size, or else IMAGE_SIZE for an official image, or else that of `file`."""
    if frame.size and frame.size.width and frame.size.height:
        return frame.size.width, frame.size.height
    if _OFFICIAL_IMAGE_NAME.search(frame.name):
        return IMAGE_SIZE
    size = read_size_or_unknown(file)
    return IMAGE_SIZE if size == UNKNOWN_SIZE and "release" in part.tags else size


FORMAT = Format(
    "BDD100K",
    _find_parts,
    _read_part,
    _list_images,
    defaults={"release": tuple(RELEASES)},
    keys=(*ATTRIBUTES, "video"),
)
