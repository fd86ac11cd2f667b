"""The common tone mapping of a directory of high-bit-depth images, if they form a sequence.

It depends on the directory's content alone, so every process derives the same one.
"""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vda.core.subsampling import get_uniform_indices
from vda.data.dataset import make_natural_sort_key
from vda.data.image_decoding import decode_page
from vda.data.image_headers import UnreadableImageError, read_header
from vda.data.tone_mapping import (
    SAMPLE_COUNT,
    ImageSample,
    ToneMapping,
    are_consecutive,
    calibrate_sequence,
    get_encoding,
    take_sample,
)

RUN_LENGTH = 4  # files listed per sample, since 8-bit images of the same scene may be interleaved
PAIR_COUNT = 7  # adjacent pairs that vote on whether a directory is a sequence
MAX_CACHED_DIRECTORIES = 2048  # about 50 kB each


class _Layout(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


def find_tone_mapping(path: Path, pixels: NDArray[Any]) -> ToneMapping | None:
    """Return the mapping for the image `path` with decoded `pixels`, or None outside a sequence."""
    path = Path(os.path.realpath(path))
    try:
        runs = _list_runs(path.parent, path.suffix, path.parent.stat().st_mtime_ns)
    except OSError:  # a directory may be searchable but not listable
        return None
    mappings = _calibrate_runs(runs, tuple(_get_size_and_mtime(run[0]) for run in runs))
    return mappings.get(_Layout(pixels.dtype, pixels.shape))


def _get_size_and_mtime(file: str) -> tuple[int, int] | None:
    with suppress(OSError):
        stat_result = Path(file).stat()
        return stat_result.st_size, stat_result.st_mtime_ns
    return None


@lru_cache(MAX_CACHED_DIRECTORIES)
def _list_runs(directory: Path, suffix: str, mtime_ns: int) -> tuple[tuple[str, ...], ...]:
    """Return evenly spaced runs of adjacent files. `mtime_ns` only invalidates the cache."""
    with os.scandir(directory) as entries:
        files = [
            entry.path for entry in entries if entry.name.endswith(suffix) and entry.name[0] != "."
        ]
    files.sort(key=lambda file: (make_natural_sort_key(file), file))
    starts = get_uniform_indices(len(files), SAMPLE_COUNT if len(files) > 1 else 0)
    return tuple(tuple(files[start : start + RUN_LENGTH]) for start in starts)


@lru_cache(MAX_CACHED_DIRECTORIES)
def _calibrate_runs(
    runs: tuple[tuple[str, ...], ...], file_versions: object
) -> dict[_Layout, ToneMapping]:
    """Return the mapping of the most common layout. `file_versions` only invalidates the cache."""
    first_samples = []
    for run in runs:
        run_samples = _read_samples(run)
        if first := next(run_samples, None):
            first_samples.append((*first, run_samples))
    if not first_samples:
        return {}
    [(layout, _)] = Counter(layout for layout, *_ in first_samples).most_common(1)
    matching = [
        (sample, remaining)
        for sample_layout, sample, remaining in first_samples
        if sample_layout == layout
    ]
    votes = []
    for index in get_uniform_indices(len(matching), PAIR_COUNT):
        sample, remaining = matching[index]
        candidates = (
            candidate for sample_layout, candidate in remaining if sample_layout == layout
        )
        if next_sample := next(candidates, None):
            votes.append(are_consecutive(sample, next_sample))
    if not votes or 2 * sum(votes) < len(votes):
        return {}
    mapping = calibrate_sequence([sample for sample, _ in matching], get_encoding(layout.dtype))
    return {layout: mapping} if mapping else {}


def _read_samples(files: tuple[str, ...]) -> Iterator[tuple[_Layout, ImageSample]]:
    """Yield the layout and statistics of `files`, except unreadable, 8-bit and blank ones."""
    for file in files:
        try:
            if (header := read_header(file)).is_8bit:
                continue
            pixels = decode_page(file, header, 0)
        except UnreadableImageError:
            continue
        if pixels.dtype != np.uint8 and not (sample := take_sample(pixels)).is_blank:
            layout = _Layout(pixels.dtype, pixels.shape)
            del pixels  # a suspended generator would keep them
            yield layout, sample
