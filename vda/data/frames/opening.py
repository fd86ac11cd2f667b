"""Selection of the frame source class for a command's INPUT argument."""

import logging
import os
import re
from collections.abc import Generator
from pathlib import Path

from vda.data.dataset import UNKNOWN_SIZE, make_natural_sort_key
from vda.data.decoding.address import (
    Address,
    make_file_address,
    make_url_address,
    make_webcam_address,
)
from vda.data.decoding.probing import probe_video
from vda.data.decoding.rates import DEFAULT_FRAME_RATE, estimate_rate
from vda.data.decoding.suffixes import is_video
from vda.data.formats import Location, locate_dataset, mot, read_unlabelled
from vda.data.frames.base import FrameSource
from vda.data.frames.image_sequence import ImageSequenceSource
from vda.data.frames.live import LiveSource
from vda.data.frames.prefetch import prefetch_in_thread
from vda.data.frames.tiff_pages import MultiPageTiffSource
from vda.data.frames.urls import is_url_without_scheme, parse_url
from vda.data.frames.video_file import VideoFileSource
from vda.data.image_headers import count_pages, describe_unread_pages, read_page_headers
from vda.data.images import (
    IMAGE_SUFFIXES,
    describe_skipped_files,
    list_images,
    read_size_or_unknown,
)
from vda.errors import UserError

log = logging.getLogger(__name__)

_DATASET_SUFFIXES = {".data", ".ini", ".json", ".list", ".txt", ".xml", ".yaml", ".yml"}
WEBCAM_PATTERN = re.compile(r"(?:/dev/video)?(0|[1-9]\d?)")


def open_source(input: str | Path) -> FrameSource:
    """Return the frame source for `input`.

    Args:
        input: A video file, an image directory, a dataset, an RTSP or HTTP URL, or a webcam index.

    Raises:
        UserError: If `input` cannot be opened or has no frames.
    """
    if video := open_video(input):
        return video
    location = locate_dataset(input, in_config=False)
    if location.query or not location.path.is_dir():
        files = read_unlabelled(location).list_frame_files()
        frame_rate = None
    else:
        directory, frame_rate = mot.locate_sequence_images(location.path)
        files, skipped_files = list_images(directory)
        for message in describe_skipped_files(skipped_files) + describe_unread_pages(files):
            log.warning("%s: %s", location, message)
    return ImageSequenceSource(
        str(location), sorted(files, key=make_natural_sort_key), frame_rate or DEFAULT_FRAME_RATE
    )


def open_video(input: str | Path) -> FrameSource | None:
    """Return `open_source(input)`, or None if `input` is an image, a directory or a dataset."""
    text = str(input)
    if url := parse_url(text):
        return open_address(make_url_address(url.unredacted, name=url.redacted))
    if (location := locate_input(text)) is None:
        return open_address(make_webcam_address(int(text.removeprefix("/dev/video"))))
    path = location.path
    if is_video(path) or _has_unknown_file_type(path):
        return open_address(make_file_address(path))
    if path.is_file() and count_pages(path) > 1:
        if tiff_headers := read_page_headers(path):
            return MultiPageTiffSource(path, tiff_headers)
        return open_address(make_file_address(path))  # an animated image
    return None


def locate_input(input: str) -> Location | None:
    """Return the file, directory or dataset that `input` names, or None for a URL or a webcam.

    Raises:
        UserError: If `input` is a malformed URL, or does not exist.
    """
    if parse_url(input):
        return None
    # Unlike the methods of Path, these do not raise for a name that is too long.
    if not os.path.isfile(input) and not os.path.isdir(input):  # noqa: PTH112, PTH113
        if WEBCAM_PATTERN.fullmatch(input):
            return None
        if is_url_without_scheme(input):
            raise UserError("INPUT has a password, but does not start with rtsp:// or http://")
    return locate_dataset(input, in_config=False)


def open_address(address: Address) -> FrameSource:
    """Return the source for `address`, after decoding a frame to fail before a model is loaded."""

    def probe_and_open() -> Generator[FrameSource, None, None]:
        info = probe_video(address)
        if info.is_live:
            yield LiveSource(address, estimate_rate(info.initial_timestamps, info.header_rates))
        else:
            yield VideoFileSource(address, info)

    # The thread keeps Ctrl-C responsive while FFmpeg blocks.
    [source] = prefetch_in_thread(probe_and_open())
    return source


def _has_unknown_file_type(path: Path) -> bool:
    """Return whether `path` is a file, but neither an image nor a dataset, so may be a video."""
    if not path.is_file() or path.suffix.lower() in IMAGE_SUFFIXES | _DATASET_SUFFIXES:
        return False
    return read_size_or_unknown(path) == UNKNOWN_SIZE
