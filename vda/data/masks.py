"""Bounding boxes from instance masks, cached outside the dataset, which may be read-only."""

import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import cv2
import msgspec
import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from vda.data.documents import read_json
from vda.data.images import decode_with_flags
from vda.errors import UserError, convert_to_user_error
from vda.files import compute_digest, get_cache_directory, write_atomically
from vda.logs import create_progress_bar

log = logging.getLogger(__name__)

# These limits bound the memory that one mask can take.
MAX_MASK_PIXELS = 20_000_000
MAX_RUNS = 2_000_000  # horizontal runs of one id; a photograph has far more than a mask
MAX_IDS = 50_000
MAX_DECODING_THREADS = 8
CACHE_VERSION = 1

IdMapReader = Callable[[str], NDArray[Any]]  # maps a file to its (H, W) instance ids


class MaskRegions(msgspec.Struct, array_like=True):
    """The regions of one mask, one per instance id. This is also the format of a cache entry."""

    file_signature: tuple[int, int, int]  # size, mtime and ctime, to detect a changed file
    size: tuple[int, int]  # width, height
    rows: list[tuple[int, int, int, int, int, int]]  # id, x1, y1, x2, y2, pixel count

    def to_arrays(self) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
        """Return the (N,) ids, (N, 4) boxes and (N,) pixel counts."""
        rows = np.array(self.rows, np.int64).reshape(-1, 6)
        return rows[:, 0], rows[:, 1:5], rows[:, 5]


def read_mask(file: str, channels: int) -> NDArray[Any]:
    """Return the (H, W, `channels`) values of the 16-bit mask `file`, in BGR order.

    The bit depth is preserved: most decoders keep only the high byte of a 16-bit colour PNG.
    """
    mask = np.atleast_3d(decode_with_flags(file, cv2.IMREAD_UNCHANGED, MAX_MASK_PIXELS))
    if mask.shape[2] != channels or mask.dtype not in (np.uint16, np.int32):
        raise UserError(
            f"{file}: expected a 16-bit mask with {channels} channels, got {8 * mask.itemsize} "
            f"bits and {mask.shape[2]} channels. Was it re-saved by another program?"
        )
    return mask


def load_regions(
    directory: Path, files: Sequence[str], read_id_map: IdMapReader
) -> list[MaskRegions]:
    """Return the regions of each mask, decoding only those that are uncached or have changed.

    Args:
        directory: The directory that contains `files`. Each directory has one cache file.
        files: The mask files.
        read_id_map: Decodes one file into (H, W) instance ids.
    """
    cache_name = f"{compute_digest(str(directory.resolve()))}.json"
    cache_file = get_cache_directory() / f"masks-{CACHE_VERSION}" / cache_name
    keys = [Path(file).relative_to(directory).as_posix() for file in files]
    with ExitStack() as stack:
        cache: dict[str, MaskRegions] = {}
        with suppress(OSError, UserError):  # a missing or corrupt cache is rebuilt
            cache_file.parent.mkdir(parents=True, exist_ok=True)
            # One process decodes the masks, while the others wait for its result.
            stack.enter_context(FileLock(cache_file.with_suffix(".lock")))
            cache = read_json(cache_file, dict[str, MaskRegions], "a cache")
        stale_files = {
            key: file
            for key, file in zip(keys, files, strict=True)
            if key not in cache or cache[key].file_signature != _read_file_signature(file)
        }
        if stale_files:
            regions = _compute_all_regions(directory, list(stale_files.values()), read_id_map)
            cache |= zip(stale_files, regions, strict=True)
            try:
                with write_atomically(cache_file) as temporary_path:
                    temporary_path.write_bytes(msgspec.json.encode(cache))
            except UserError as error:
                log.warning("%s. Set XDG_CACHE_HOME to cache the boxes of these masks.", error)
    return [cache[key] for key in keys]


def compute_regions(file: str, read_id_map: IdMapReader) -> MaskRegions:
    """Compute the box and pixel count of each id in `read_id_map(file)`.

    The mask is run-length encoded first, since it has far fewer runs than pixels.
    """
    file_signature = _read_file_signature(file)
    id_map = read_id_map(file)
    height, width = id_map.shape
    is_run_start = np.ones(id_map.shape, bool)
    np.not_equal(id_map[:, 1:], id_map[:, :-1], out=is_run_start[:, 1:])
    if np.count_nonzero(is_run_start) > MAX_RUNS:
        raise UserError(f"{file}: its ids change more often than the limit of {MAX_RUNS:,} times")
    run_starts = np.flatnonzero(is_run_start)
    run_lengths = np.diff(run_starts, append=id_map.size)
    y, x = np.divmod(run_starts, width)

    # Group the runs by id, and reduce each group.
    order = np.argsort(id_map[y, x], kind="stable")
    y, x, run_lengths = y[order], x[order], run_lengths[order]
    ids, group_starts = np.unique(id_map[y, x], return_index=True)
    if len(ids) > MAX_IDS:
        raise UserError(f"{file}: has {len(ids):,} ids, more than the limit of {MAX_IDS:,} ids")
    top_left = np.minimum.reduceat(np.column_stack([x, y]), group_starts)
    bottom_right = np.maximum.reduceat(np.column_stack([x + run_lengths, y + 1]), group_starts)
    pixel_counts = np.add.reduceat(run_lengths, group_starts)
    rows = np.column_stack([ids, top_left, bottom_right, pixel_counts])
    return MaskRegions(file_signature, (width, height), rows.tolist())


def _compute_all_regions(
    directory: Path, files: list[str], read_id_map: IdMapReader
) -> list[MaskRegions]:
    all_regions = []
    with (
        ThreadPoolExecutor(min(MAX_DECODING_THREADS, os.cpu_count() or 1)) as pool,
        create_progress_bar(f"masks in {directory.name}", "mask", len(files)) as progress_bar,
    ):
        for regions in pool.map(lambda file: compute_regions(file, read_id_map), files):
            all_regions.append(regions)
            progress_bar.update()
    return all_regions


def _read_file_signature(file: str) -> tuple[int, int, int]:
    with convert_to_user_error(file, "cannot read the mask"):
        status = Path(file).stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns  # a copy can preserve the mtime
