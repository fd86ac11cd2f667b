"""Finding images that occur in more than one split of a run."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from vda.core.subspaces import iterate_chunk_slices
from vda.data.dataset import Dataset
from vda.data.images import read_image
from vda.fingerprints import compute_file_digests
from vda.threads import map_in_threads

VIDEO_FORMAT = "video"  # the `Dataset.format` of frames that were extracted from a video

THUMBNAIL_SIDE = 32
# The most that any thumbnail pixel of a re-encoded frame differs, in grey levels. Empirical.
MAX_THUMBNAIL_DIFFERENCE = 8
COMPARISON_CHUNK_SIZE = 1024


def describe_overlaps(splits: Mapping[str, Sequence[Dataset]]) -> list[str]:
    """Return a message per pair of `splits` with images in common.

    Files are compared by their bytes. A video's frames are re-encoded, so they are compared with
    the images of later splits by thumbnails.

    Args:
        splits: The datasets of each role in a run, by config key, such as DATASETS.TEST.
    """
    files = {key: _list_files(datasets) for key, datasets in splits.items()}
    digests = {key: compute_file_digests(split_files) for key, split_files in files.items()}
    messages = []
    for first_key, second_key in combinations(splits, 2):
        first_digests = set(digests[first_key])
        is_common = np.array([digest in first_digests for digest in digests[second_key]], bool)
        if videos := [dataset for dataset in splits[first_key] if dataset.format == VIDEO_FORMAT]:
            is_common |= find_reencoded_frames(_list_files(videos), files[second_key])
        if is_common.any():
            messages.append(
                f"{first_key} and {second_key} overlap: {is_common.sum()} of the latter's "
                f"{len(is_common)} images are in both, such as "
                f"{files[second_key][is_common.argmax()]}."
            )
    return messages


def find_reencoded_frames(frame_files: Sequence[str], files: Sequence[str]) -> NDArray[np.bool_]:
    """Return a mask of the `files` that look the same as one of `frame_files`."""
    frames, thumbnails = _read_thumbnails(frame_files), _read_thumbnails(files)
    squared_norms = np.square(frames).sum(1)
    is_frame = np.zeros(len(files), bool)
    for chunk in iterate_chunk_slices(len(files), COMPARISON_CHUNK_SIZE):
        nearest_indices = (squared_norms - 2 * thumbnails[chunk] @ frames.T).argmin(1)
        differences = np.abs(thumbnails[chunk] - frames[nearest_indices]).max(1)
        is_frame[chunk] = differences <= MAX_THUMBNAIL_DIFFERENCE
    return is_frame


def _list_files(datasets: Sequence[Dataset]) -> list[str]:
    return [file for dataset in datasets for file in dataset.files.tolist()]


def _read_thumbnails(files: Sequence[str]) -> NDArray[np.float64]:
    """Return flattened grey thumbnails, with shape (len(files), THUMBNAIL_SIDE ** 2)."""

    def read_thumbnail(file: str) -> np.ndarray:
        grey = cv2.cvtColor(read_image(Path(file)), cv2.COLOR_RGB2GRAY)
        return cv2.resize(grey, (THUMBNAIL_SIDE, THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA)

    thumbnails = np.array(map_in_threads(read_thumbnail, files), float)
    return thumbnails.reshape(len(files), THUMBNAIL_SIDE**2)
