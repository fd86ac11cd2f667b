"""CVAT XML 1.1, for images and for video. Pixels and frames count from 0."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from vda.data.dataset import UNKNOWN_SIZE, DatasetBuilder
from vda.data.formats.base import Format, Part, parse_frame_number
from vda.data.formats.cvat_elements import (
    AREA_TAGS,
    Task,
    Track,
    convert_element_errors,
    get_location,
    is_ignored,
    parse_extent,
    parse_label,
    parse_labels,
    parse_tasks,
    parse_track,
)
from vda.data.formats.discovery import DEFAULT_SPLIT, find_label_files, get_root_tag
from vda.data.formats.exports import check_image_coverage, create_parts, list_directory_images
from vda.data.formats.image_locator import ImageLocator, remove_image_suffix, split_path
from vda.data.formats.shapes import (
    Shape,
    add_shapes,
    parse_image_size,
    report_shape_without_box,
    report_shape_without_label,
)
from vda.data.images import read_size_or_unknown
from vda.data.selection import Selection
from vda.data.xml_stream import stream_children
from vda.errors import UserError

FRAME_NAME = "frame_{:06}"
FRAME_SUFFIX = ".PNG"  # as CVAT names the frames that it exports


class _Header(NamedTuple):
    labels: list[str]
    tasks: list[Task]
    subsets: list[str]
    has_images: bool  # "CVAT for images", and not "CVAT for video"


class _Image(NamedTuple):
    name: str
    location: str
    size: tuple[int, int]
    shapes: list[Shape]


@dataclass
class _Video:
    task: Task
    tracks: list[tuple[str | None, Track, str]] = field(default_factory=list)  # with its location
    parts_by_frame: dict[int, list[Shape]] = field(default_factory=dict)  # of grouped tracks
    last_frame: int = -1

    def get_frames(self) -> range:
        return self.task.frames or range(self.last_frame + 1)


def _has_signature(header: str) -> bool:
    has_content = re.search(r"<(version|meta|image|track)[\s>]", header)
    return bool(has_content) and get_root_tag(header) == "annotations"


def _find_parts(path: Path) -> list[Part]:
    files = find_label_files(path, {".xml"}, _has_signature)
    return create_parts(path, files, lambda file: _read_header(file).subsets)


def _read_header(file: Path) -> _Header:
    meta, children = Element("meta"), stream_children(file)
    first = Element("track")
    for child in children:
        if child.tag == "meta":
            meta = child
        elif child.tag in ("image", "track"):
            first = child
            break
    with convert_element_errors(file, meta):
        tasks = parse_tasks(meta)
    subsets = [task.subset for task in tasks]
    if "subset" in first.attrib and first.get("subset") not in subsets:
        subsets = [child.get("subset") or DEFAULT_SPLIT for child in chain([first], children)]
    return _Header(parse_labels(meta), tasks, list(dict.fromkeys(subsets)), first.tag == "image")


def _select_tasks(header: _Header, selection: Selection) -> list[Task]:
    if len(header.tasks) == 1 and "task" not in selection:
        return header.tasks
    names = selection.choose("task", [task.name for task in header.tasks])
    return [task for task in header.tasks if task.name in names]


def _is_in_part(subset: str, header: _Header, part: Part) -> bool:
    return len(header.subsets) == 1 or subset == part.tags["split"]


def _filter_tasks(header: _Header, part: Part, tasks: list[Task]) -> list[Task]:
    if len(header.tasks) == 1:
        return tasks
    return [task for task in tasks if _is_in_part(task.subset, header, part)]


def _stream_selected(
    header: _Header, part: Part, tasks: list[Task]
) -> Iterator[tuple[Element, Task | None]]:
    """Yield each <image> or <track> of `part` that is in `tasks`, with its task if it is known."""
    tasks_by_id = {task.id: task for task in header.tasks}
    expected_tag = "image" if header.has_images else "track"
    for element in stream_children(part.labels):
        if element.tag not in ("image", "track"):
            continue
        task = tasks_by_id.get(element.get("task_id", ""))
        task = header.tasks[0] if len(header.tasks) == 1 else task
        subset = element.get("subset") or (task.subset if task else DEFAULT_SPLIT)
        with convert_element_errors(part.labels, element):
            if element.tag != expected_tag:
                raise ValueError("the file has both <image> and <track> elements")
            if subset not in header.subsets:
                raise ValueError(f"its subset {subset!r} is not listed in <meta>")
            if element.tag == "track" and task and len(header.tasks) > 1 and subset != task.subset:
                raise ValueError(f"its subset {subset!r} is not that of its task")
            if element.tag == "track" and task is None:
                raise ValueError(f"its task_id {element.get('task_id')!r} is not listed in <meta>")
        if (task is None or task in tasks) and _is_in_part(subset, header, part):
            yield element, task


def _create_locator(header: _Header, part: Part) -> ImageLocator:
    other_subsets = [name for name in header.subsets if not _is_in_part(name, header, part)]
    return ImageLocator(part.labels.parent, part.tags.get("split"), other_subsets)


def _parse_image(builder: DatasetBuilder | None, file: Path, element: Element) -> _Image:
    """Parse an <image>, and its shapes too if there is a `builder` to count omissions in."""
    with convert_element_errors(file, element):
        if not split_path(name := element.attrib["name"]):
            raise ValueError("its name is empty")
        size = parse_image_size(element.get("width"), element.get("height"))
    shapes = []
    groups = Counter((box.get("label"), box.get("group_id")) for box in element.iterfind("box"))
    for child in element if builder else ():
        if builder and child.tag not in AREA_TAGS:
            report_shape_without_box(builder, f"<{child.tag}>", get_location(file, child))
            continue
        # Several boxes in one group are related objects, and not the parts of one.
        is_part = groups[child.get("label"), child.get("group_id")] <= 1
        with convert_element_errors(file, child):
            group = _get_group(child) if is_part else None
            shapes.append(Shape(parse_label(child), parse_extent(child), is_ignored(child), group))
        if builder and shapes[-1].label is None:
            report_shape_without_label(builder, get_location(file, child))
    return _Image(name, get_location(file, element), size, shapes)


def _get_group(element: Element) -> str | None:
    return None if (group := element.get("group_id")) in ("", "0") else group


def _resolve_images(images: list[_Image], locator: ImageLocator, part: Part) -> list[str]:
    directories = {name for image in images for name in split_path(image.name)[-2:-1]}
    locations: dict[str, str] = {}
    for image in images:
        try:
            file = locator.find_image(image.name, directories)
        except UserError as error:
            raise UserError(f"{image.location}: {error}") from error
        file = file or _get_expected_path(part, image.name)
        if file in locations:
            raise UserError(f"{image.location}: {file} is also labelled at {locations[file]}")
        locations[file] = image.location
    return list(locations)


def _get_expected_path(part: Part, name: str) -> str:
    """Return where CVAT would have exported the missing image `name`."""
    names = split_path(name)
    directory, split = part.labels.parent, part.tags.get("split", "")
    subdirectories = [] if names[0] == "images" else ["images"]
    subdirectories += split_path(split) if split != directory.name else []
    suffix = FRAME_SUFFIX if remove_image_suffix(name) == name else ""
    return "/".join([directory.as_posix(), *subdirectories, *names]) + suffix


def _parse_videos(
    builder: DatasetBuilder,
    file: Path,
    tasks: list[Task],
    elements: Iterable[tuple[Element, Task | None]],
) -> list[_Video]:
    videos = {task: _Video(task) for task in tasks}
    for element, task in elements:
        assert task
        video, location = videos[task], get_location(file, element)
        if not (shapes := [child for child in element if child.tag in AREA_TAGS]):
            kind = f"track of <{element[0].tag}>" if len(element) else "empty track"
            report_shape_without_box(builder, kind, location)
            continue
        with convert_element_errors(file, element):
            label, track = parse_label(element), parse_track(file, shapes, task)
        if label is None:
            report_shape_without_label(builder, location)
        video.last_frame = int(track.frames.max(initial=video.last_frame))
        if (group := _get_group(element)) and shapes[0].tag != "box":
            for frame, box, ignored in zip(*(column.tolist() for column in track), strict=True):
                video.parts_by_frame.setdefault(frame, []).append(Shape(label, box, ignored, group))
        else:
            video.tracks.append((label, track, location))
    return list(videos.values())


def _resolve_frames(
    video: _Video, locator: ImageLocator, part: Part, is_project: bool
) -> dict[int, str]:
    """Return the file of each frame. If images were exported, a deleted frame has none."""
    task, frames = video.task, video.get_frames()
    names = {frame: FRAME_NAME.format(frame + task.offset) for frame in frames}
    files = {frame: file for frame, name in names.items() if (file := locator.find_image(name))}
    if files:
        next_name = FRAME_NAME.format(frames[-1] + 1)
        if not is_project and frames[0] not in files and locator.find_image(next_name):
            raise UserError(
                f"{part.labels}: the images have {next_name} and lack {names[frames[0]]}, so they "
                "seem to be numbered from 1. CVAT numbers frames from 0."
            )
        return files
    numbered = {parse_frame_number(remove_image_suffix(file)): file for file in locator.files}
    if not is_project and task.mode != "annotation" and len(numbered) == len(locator.files):
        for first_number in 0, 1:  # frames that another program extracted
            if numbered.keys() == {frame + first_number for frame in frames}:
                return {frame: numbered[frame + first_number] for frame in frames}
    if task.mode == "annotation":
        raise UserError(
            f'{part.labels}: is a "CVAT for video" export of a task of images, which omits their '
            'names. Export it as "CVAT for images".'
        )
    directory = f"task_{task.id}/" if is_project else ""
    return {
        frame: _get_expected_path(part, directory + FRAME_NAME.format(frame)) for frame in frames
    }


def _add_video(builder: DatasetBuilder, video: _Video, files: dict[int, str]) -> None:
    frames, size = video.get_frames(), video.task.size
    if size == UNKNOWN_SIZE and files:
        size = read_size_or_unknown(next(iter(files.values())))
    deleted = [
        FRAME_NAME.format(frame + video.task.offset) for frame in frames if frame not in files
    ]
    builder.report("left out {} frames that have no image", deleted)
    images = np.full(frames.stop, -1, np.int64)
    images[list(files)] = [builder.add_image(file, size) for file in files.values()]
    for label, track, location in video.tracks:
        rows = images[track.frames] >= 0
        builder.add_boxes(
            images[track.frames[rows]],
            builder.register_classes([label]).repeat(rows.sum()),
            track.boxes[rows],
            track.ignored[rows],
            where=lambda _, location=location: location,  # type: ignore[misc]
        )
    for frame in video.parts_by_frame.keys() & files.keys():
        add_shapes(builder, int(images[frame]), video.parts_by_frame[frame])


def _read_part(builder: DatasetBuilder, part: Part, selection: Selection) -> None:
    header = _read_header(part.labels)
    tasks, locator = _select_tasks(header, selection), _create_locator(header, part)
    elements = _stream_selected(header, part, tasks)
    builder.register_classes(header.labels)
    if header.has_images:
        images = [_parse_image(builder, part.labels, element) for element, _ in elements]
        files = _resolve_images(images, locator, part)
        check_image_coverage(builder, part, locator, files)
        for image, file in zip(images, files, strict=True):
            size = read_size_or_unknown(file) if image.size == UNKNOWN_SIZE else image.size
            add_shapes(builder, builder.add_image(file, size), image.shapes)
        return
    videos = _parse_videos(builder, part.labels, _filter_tasks(header, part, tasks), elements)
    frame_files = [_resolve_frames(video, locator, part, len(header.tasks) > 1) for video in videos]
    files = [file for files_by_frame in frame_files for file in files_by_frame.values()]
    check_image_coverage(builder, part, locator, files)
    for video, files_by_frame in zip(videos, frame_files, strict=True):
        _add_video(builder, video, files_by_frame)


def _list_images(part: Part, selection: Selection) -> list[str]:
    if "task" not in selection and (files := list_directory_images(part, selection)):
        return files
    header = _read_header(part.labels)
    tasks, locator = _select_tasks(header, selection), _create_locator(header, part)
    if header.has_images:
        elements = _stream_selected(header, part, tasks)
        images = [_parse_image(None, part.labels, element) for element, _ in elements]
        return _resolve_images(images, locator, part)
    is_project = len(header.tasks) > 1
    return [
        file
        for task in _filter_tasks(header, part, tasks)
        for file in _resolve_frames(_Video(task), locator, part, is_project).values()
    ]


FORMAT = Format("CVAT", _find_parts, _read_part, _list_images, keys=("task",))
