"""Match labelled images to the frames of a video or image sequence. See docs/metrics.md."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Container, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vda.data.dataset import Dataset, make_natural_sort_key
from vda.data.formats import cvat, mot
from vda.data.frames import ALL_FRAMES
from vda.data.images import IMAGE_SUFFIXES, find_files
from vda.errors import UserError

log = logging.getLogger(__name__)

FrameNumbers = NDArray[np.int64]  # for each labelled image: its frame from 1, or 0 if it has none

# CVAT numbers these from 0 and FFmpeg from 1.
_CVAT_FRAME_NAME = re.compile(r"frame_\d{6}")
# A photo camera's counter, as in IMG_0042 or DSC00042, is not a frame number.
_PHOTO_NAME = re.compile(r"[A-Z_]{3}[A-Z_0]\d{4}")
_NUMBERED_NAME = re.compile(r"(.*?)(\d{1,18})")  # as many digits as int64 holds
# A detections file may end before the video does, but must reach this fraction of the frame numbers
# parsed from image names. Empirical.
MIN_REACHED_FRACTION = 0.5


def match_image_names(names: Sequence[str], candidates: Sequence[str]) -> NDArray[np.int64]:
    """Return the index in `candidates` of each path in `names`, or -1.

    Paths match by file stem, and by as many parent directories as make both lists unique.
    """
    paths, candidate_paths = list(map(_split_path, names)), list(map(_split_path, candidates))
    for depth in range(1, max(map(len, paths + candidate_paths)) + 1):
        keys = [parts[-depth:] for parts in paths]
        candidate_keys = [parts[-depth:] for parts in candidate_paths]
        key_counts = [*Counter(keys).items(), *Counter(candidate_keys).items()]
        duplicates = [key for key, count in key_counts if count > 1]
        if not duplicates:
            indices = {key: index for index, key in enumerate(candidate_keys)}
            return np.array([indices.get(key, -1) for key in keys], np.int64)
    raise UserError(f"{Path(*duplicates[0])}: two images have this name, so labels are ambiguous")


def match_image_sequence(
    ground_truth: Dataset, image_files: Sequence[str], source_name: str
) -> FrameNumbers:
    """Find the frame of each labelled image in an image sequence, by path, name or number.

    Args:
        ground_truth: The labels.
        image_files: The sequence's files, in frame order.
        source_name: The sequence's name, for error messages.

    Returns:
        The frame number of each image of `ground_truth`, from 1, or 0 if it has none.
    """
    files = ground_truth.files.tolist()
    frame_by_path = {Path(file).absolute(): frame for frame, file in enumerate(image_files, 1)}
    frames = np.array([frame_by_path.get(Path(file).absolute(), 0) for file in files], np.int64)
    if frames.any():
        return frames
    numbers, source_numbers = _parse_numbers(files), _parse_numbers(image_files)
    # MOTChallenge's frame 1 is named 000001 even if the source's images are numbered from 0.
    is_shifted = ground_truth.format == mot.FORMAT.name and 0 in source_numbers and 0 not in numbers
    if not is_shifted and (frames := match_image_names(files, image_files) + 1).any():
        return frames
    if len(numbers) and len(source_numbers) and not _is_consecutive(source_numbers):
        # The source is a subset of a video's frames, so only the numbers identify its images.
        frame_by_number = {number: frame for frame, number in enumerate(source_numbers.tolist(), 1)}
        frames = np.array([frame_by_number.get(n - is_shifted, 0) for n in numbers.tolist()])
        if np.count_nonzero(frames) == min(len(files), len(image_files)):
            return frames
    if len(files) != len(image_files) and not _is_consecutive(source_numbers):
        raise UserError(
            f"{ground_truth.source} and {source_name} have no image name in common: "
            f"the labels have {Path(files[0]).name}, and the input {Path(image_files[0]).name}"
        )
    return match_frames(ground_truth, source_name, frame_count=len(image_files))


def match_frames(
    ground_truth: Dataset,
    source_name: object,
    frame_count: int | None = None,
    last_row_frame: int | None = None,
    selection: Container[int] = ALL_FRAMES,
) -> FrameNumbers:
    """Find the frame of each labelled image, from the number in its name or from its position.

    Args:
        ground_truth: The labels of one sequence.
        source_name: The video or the detections file, for error messages.
        frame_count: The length of the video, if it is known.
        last_row_frame: The last frame of the detections file, if the length is unknown.
        selection: The frames that will be evaluated.

    Returns:
        The frame number of each image of `ground_truth`, from 1, or 0 if it has none.

    Raises:
        UserError: If no numbering fits, or several fit and differ within `selection`.
    """
    files = ground_truth.files.tolist()
    directories = {file.rpartition("/")[0] for file in files}
    if len(directories) > 1:
        raise UserError(
            f"{source_name} is one video, but {ground_truth.source} has several. Choose one."
        )
    if ground_truth.format == mot.FORMAT.name:
        numbers = np.array([_split_number(file)[1] for file in files], np.int64)
        return np.where(numbers < 0, 0, numbers + (0 in numbers))
    candidates = _list_candidate_numberings(
        ground_truth, Path(directories.pop()), frame_count, last_row_frame, selection
    )

    problem = f"{ground_truth.source}: cannot tell which frames of {source_name} its images are."
    advice = "Name each image by its frame number from 1, as 000123.jpg, or label every frame."
    if not candidates:
        last_frame = frame_count or last_row_frame
        length_note = f", and the last frame is {last_frame}" if last_frame else ""
        raise UserError(
            f"{problem} There are {len(files)}, such as {Path(files[-1]).name}{length_note}, so "
            f"neither their order nor their names fit. {advice} If only some frames were "
            "processed, pass --frames."
        )
    selected = [np.where(select_frames(frames, selection), frames, 0) for frames in candidates]
    for frames, selected_frames in zip(candidates[1:], selected[1:], strict=True):
        if len(conflicts := np.flatnonzero(selected_frames != selected[0])):
            index = conflicts[0]
            raise UserError(
                f"{problem} {Path(files[index]).name} may be frame "
                f"{candidates[0][index] or 'none'} or {frames[index] or 'none'}, depending on "
                "whether names count from 0 or 1 and whether the input was an image sequence. "
                f"{advice}"
            )
    return candidates[0]


def select_frames(frames: FrameNumbers, selection: Container[int]) -> NDArray[np.bool_]:
    """Return a mask of the `frames` that are in `selection`."""
    if selection == ALL_FRAMES:
        return frames > 0
    return np.array([frame in selection for frame in frames.tolist()], bool)


def warn_of_unmatched_images(
    ground_truth: Dataset, frames: FrameNumbers, source_name: object
) -> None:
    """Warn of the images of `ground_truth` whose entry in `frames` is 0, for `source_name`."""
    if len(files := ground_truth.files[frames == 0]):
        message = "%d labelled images, such as %s, are not frames of %s, so they are not scored"
        log.warning(message, len(files), Path(files[0]).name, source_name)


def find_image_indices(row_frames: NDArray[np.int64], frames: FrameNumbers) -> NDArray[np.int64]:
    """Return, for each of `row_frames` (R,), the index of that frame in `frames`, or -1."""
    order = np.argsort(frames)
    indices = order[np.searchsorted(frames[order], row_frames).clip(max=len(frames) - 1)]
    return np.where(frames[indices] == row_frames, indices, -1)


def _list_candidate_numberings(
    ground_truth: Dataset,
    directory: Path,
    frame_count: int | None,
    last_row_frame: int | None,
    selection: Container[int],
) -> list[FrameNumbers]:
    """Return the numberings that fit the source's length, the preferred one first.

    `directory` contains the labelled images. The other arguments are as for `match_frames`.
    """
    names = [Path(file).name for file in ground_truth.files.tolist()]
    image_files = find_files(directory, IMAGE_SUFFIXES, deep=False) if directory.is_dir() else []

    # An image sequence is numbered by position: among the labelled images, or among all images in
    # `directory`. Each entry is the sequence's length and the resulting numbering.
    by_position = [(len(names), np.array(ground_truth.get_frame_numbers(), np.int64))]
    sorted_names = sorted((Path(file).name for file in image_files), key=make_natural_sort_key)
    positions = {name: position for position, name in enumerate(sorted_names, 1)}
    if (frames := np.array([positions.get(name, 0) for name in names], np.int64)).any():
        by_position.append((len(image_files), frames))
    source_length = frame_count or (last_row_frame if selection == ALL_FRAMES else None)
    if exact_fits := [frames for length, frames in by_position if length == source_length]:
        return exact_fits[-1:]

    by_name = _list_numberings_by_name(ground_truth, image_files, selection)
    if by_name and by_name[0].max() == len(names) and by_position[-1][1].all():
        return by_name[:1]  # numbered from the first frame without gaps, and none is missing
    last_frame = frame_count or last_row_frame
    min_fraction = 1 if frame_count else MIN_REACHED_FRACTION
    candidates = []
    for frames in by_name:
        selected = frames[select_frames(frames, selection)]
        if (
            last_frame is None
            or frames.max() == len(names)  # numbered from the first frame without gaps
            or np.sum(selected <= last_frame) >= max(1, min_fraction * len(selected))
        ):
            candidates.append(frames)
    if last_row_frame is not None:
        candidates += [frames for length, frames in by_position if length >= last_row_frame]
    return candidates


def _list_numberings_by_name(
    ground_truth: Dataset, image_files: Sequence[str], selection: Container[int]
) -> list[FrameNumbers]:
    """Return up to two numberings parsed from file names: 1-based, 0-based or both."""
    files = ground_truth.files.tolist()
    if not len(numbers := _parse_numbers(files)):
        return []
    stem, (prefix, _) = _split_path(files[0])[-1], _split_number(files[0])
    is_cvat_name = _CVAT_FRAME_NAME.fullmatch(stem)
    if (
        0 in numbers
        or (prefix, 0) in map(_split_number, image_files)
        or (is_cvat_name and files[0].endswith(cvat.FRAME_SUFFIX))
    ):
        return [numbers + 1]
    if 1 in numbers or (prefix, 1) in map(_split_number, image_files):
        return [numbers]
    if _PHOTO_NAME.fullmatch(stem):
        return []
    # If `selection` has a step, it may contain the frames of only one of the two numberings.
    fits_one_based = select_frames(numbers, selection).any()
    fits_zero_based = select_frames(numbers + 1, selection).any()
    if is_cvat_name and fits_one_based == fits_zero_based:
        return [numbers, numbers + 1]
    return [numbers + bool(is_cvat_name and fits_zero_based)]


def _parse_numbers(files: Sequence[str]) -> NDArray[np.int64]:
    """Return each name's trailing number; empty unless the names differ only in that number."""
    prefixes, numbers = zip(*map(_split_number, files), strict=True)
    is_numbered = len(set(prefixes)) == 1 and len(set(numbers) - {-1}) == len(files)
    return np.array(numbers if is_numbered else (), np.int64)


def _is_consecutive(numbers: NDArray[np.int64]) -> bool:
    """Return whether distinct `numbers` count from 0 or 1 without gaps."""
    return bool(len(numbers) and numbers.min() <= 1 and np.ptp(numbers) == len(numbers) - 1)


def _split_number(file: str) -> tuple[str, int]:
    """Return the stem of `file` before its final digits, and their value or -1."""
    match = _NUMBERED_NAME.fullmatch(stem := _split_path(file)[-1])
    return (match[1], int(match[2])) if match else (stem, -1)


def _split_path(file: str) -> tuple[str, ...]:
    """Return the directories and the stem of `file`, a POSIX or Windows path."""
    *directories, name = unicodedata.normalize("NFC", file).replace("\\", "/").split("/")
    return *directories, name.rpartition(".")[0] or name
