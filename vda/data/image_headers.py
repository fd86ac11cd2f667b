"""Reading of an image's size, orientation, bit depth and page count, without decoding it."""

import re
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import cv2
from PIL import ExifTags, Image, TiffImagePlugin

from vda.data.documents import read_bytes
from vda.errors import UserError, convert_to_user_error

MAX_PIXELS = 100_000_000  # per image or frame, which is 300 MB as 8-bit RGB
HEADER_BYTES = 4096  # the length of the prefix that is parsed without Pillow
PNG_SIGNATURE, JPEG_SIGNATURE = b"\x89PNG", b"\xff\xd8"
_TIFF_SIGNATURES = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"  # the last two are BigTIFF
_JPEG_SKIPPED_MARKERS = 0xE0, 0xE2, 0xDB, 0xC4, 0xFE  # JFIF, colour profile, tables, comment
_JPEG_START_OF_FRAME = b"\xff\xc0", b"\xff\xc2"  # baseline and progressive
# Byte offsets from a start-of-frame marker: of the height and width, and of their end.
_JPEG_SIZE_OFFSET, _JPEG_SIZE_END = 5, 9
_PNG_SIZE_OFFSET, _PNG_BIT_DEPTH_OFFSET = 16, 24  # in the file, whose first chunk is IHDR
_PARSER_ERRORS = ValueError, LookupError, TypeError, SyntaxError, EOFError, struct.error
_EIGHT_BIT_FORMATS = "BMP", "GIF", "JPEG", "MPO", "WEBP"
# The EXIF orientation for AVIF's mirror axis and number of anticlockwise quarter turns.
_AVIF_ORIENTATIONS = {None: (1, 8, 3, 6), 0: (4, 5, 2, 7), 1: (2, 7, 4, 5)}
_TIFF_THUMBNAIL_OR_MASK = 0b101  # bits of NewSubfileType
_TIFF_SAMPLE_KINDS = {1: "u", 2: "i", 3: "f", 4: "u"}  # by SampleFormat; 4 is "undefined"
_TIFF_WHITE_IS_ZERO, _TIFF_SEPARATE_PLANES = 0, 2
Tag = ExifTags.Base


class UnreadableImageError(UserError):
    """One image file is missing, corrupt or over the size limit."""


class TiffLayout(NamedTuple):
    """The sample format of one TIFF page."""

    channel_count: int
    bits: int  # per channel
    kind: str  # as NumPy's: "u", "i" or "f"; empty for complex numbers
    is_planar: bool
    is_white_zero: bool


class ImageHeader(NamedTuple):
    """The properties of an image, or of one page, that are known before decoding."""

    stored_size: tuple[int, int]  # width and height before `orientation` is applied
    is_8bit: bool  # also False if the header does not determine it
    orientation: int = 1  # EXIF's values, 1 to 8
    tiff: TiffLayout | None = None

    @property
    def size(self) -> tuple[int, int]:
        """Width and height as displayed. EXIF orientations 5 to 8 transpose the image."""
        return self.stored_size[::-1] if self.orientation > 4 else self.stored_size


@contextmanager
def report_unreadable(path: Path | str, *causes: type[Exception]) -> Iterator[None]:
    """Turn an OSError, or one of `causes`, into an UnreadableImageError about `path`."""
    try:
        with convert_to_user_error(path, "cannot read the image", *causes):
            yield
    except UserError as error:
        raise UnreadableImageError(*error.args) from error


def read_header(path: Path | str, limit: int = MAX_PIXELS) -> ImageHeader:
    """Return the header of the image at `path`, which may have at most `limit` pixels."""
    with report_unreadable(path, *_PARSER_ERRORS):
        prefix = read_bytes(path, HEADER_BYTES)
        header = _parse_header_fast(prefix) or _read_header_generic(path, prefix)
    return _check_size(path, header, limit)


def read_page_headers(path: Path | str) -> dict[int, ImageHeader]:
    """Return the header of each page of a TIFF by its index, or nothing for another format."""
    with report_unreadable(path, *_PARSER_ERRORS), warnings.catch_warnings(action="ignore"):
        return {
            index: _check_size(path, _parse_tiff_tags(tags), MAX_PIXELS)
            for index, tags in enumerate(_read_tiff_directories(path))
            if not index or not tags.get(Tag.NewSubfileType, 0) & _TIFF_THUMBNAIL_OR_MASK
        }


def count_pages(path: Path | str) -> int:
    """Return the number of pages or animation frames. It is 1 for an unreadable file."""
    with suppress(UserError, OSError, Image.DecompressionBombError, cv2.error, *_PARSER_ERRORS):
        prefix = read_bytes(path, HEADER_BYTES)
        if prefix.startswith(_TIFF_SIGNATURES):
            return len(read_page_headers(path)) or 1
        if prefix[4:12] == b"ftypavis":
            return cv2.imcount(str(path)) or 1
        if not prefix.startswith(JPEG_SIGNATURE) and not _parse_header_fast(prefix):
            with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
                return getattr(image, "n_frames", 1)
    return 1


def describe_unread_pages(files: Sequence[str]) -> list[str]:
    """Return a message, or none, that counts the pages of `files` that follow their first."""
    candidates = (file for file in files if not file.lower().endswith((".jpg", ".jpeg")))
    unread_counts = {file: count for file in candidates if (count := count_pages(file) - 1)}
    if not unread_counts:
        return []
    page_count, example = sum(unread_counts.values()), next(iter(unread_counts))
    return [
        f"left out {page_count} later pages of {len(unread_counts)} multi-page or animated "
        f"images, such as {example}. Give such a file alone to read it as a video."
    ]


def _check_size(path: Path | str, header: ImageHeader, limit: int) -> ImageHeader:
    width, height = header.size
    if width * height > limit:
        raise UnreadableImageError(
            f"{path}: {width}x{height} is over the limit of {limit:,} pixels"
        )
    return header


def _parse_header_fast(prefix: bytes) -> ImageHeader | None:
    """Return the header of a PNG or JPEG without EXIF data from the file's `prefix`, or None.

    Opening every file with Pillow would dominate the time to index a dataset.
    """
    size, is_8bit = (0, 0), True
    if prefix.startswith(PNG_SIGNATURE):
        has_all_metadata = prefix.find(b"IDAT") > _PNG_BIT_DEPTH_OFFSET
        if has_all_metadata and b"eXIf" not in prefix and b"acTL" not in prefix:
            size = struct.unpack_from(">II", prefix, _PNG_SIZE_OFFSET)
            is_8bit = _is_8bit_png(prefix)
    elif prefix.startswith(JPEG_SIGNATURE):
        size = _parse_jpeg_size(prefix)
    return ImageHeader(size, is_8bit) if all(size) else None


def _parse_jpeg_size(prefix: bytes) -> tuple[int, int]:
    """Return (width, height), or (0, 0) if EXIF data or an unknown segment precedes them."""
    offset = len(JPEG_SIGNATURE)
    while offset + _JPEG_SIZE_END < len(prefix):
        marker, segment_length = struct.unpack_from(">2sH", prefix, offset)
        if marker in _JPEG_START_OF_FRAME:
            height, width = struct.unpack_from(">HH", prefix, offset + _JPEG_SIZE_OFFSET)
            return width, height
        if marker[0] != 0xFF or marker[1] not in _JPEG_SKIPPED_MARKERS:
            break
        offset += len(marker) + segment_length
    return 0, 0


def _is_8bit_png(prefix: bytes) -> bool:
    return prefix.startswith(PNG_SIGNATURE) and prefix[_PNG_BIT_DEPTH_OFFSET] <= 8


def _read_header_generic(path: Path | str, prefix: bytes) -> ImageHeader:
    """Return the header of `path` in any format, given the file's `prefix`.

    Pillow opens neither colour PFM nor most TIFF sample formats, and few builds open AVIF.
    """
    if prefix[4:11] == b"ftypavi":
        return _parse_avif_header(prefix)
    if match := re.match(rb"P[Ff]\s+(\d+)\s+(\d+)\s", prefix):
        return ImageHeader((int(match[1]), int(match[2])), is_8bit=False)
    with warnings.catch_warnings(action="ignore"):
        for tags in _read_tiff_directories(path):
            return _parse_tiff_tags(tags)
        try:
            with Image.open(path) as image:
                exif = Image.Exif()
                with suppress(*_PARSER_ERRORS):  # the pixels are readable without it
                    exif.load(image.info.get("exif", b""))
                is_8bit = image.format in _EIGHT_BIT_FORMATS or _is_8bit_png(prefix)
                return ImageHeader(
                    image.size, is_8bit, _parse_orientation(exif.get(Tag.Orientation))
                )
        except Image.DecompressionBombError as error:
            raise UserError(f"{path}: is over the limit of {MAX_PIXELS:,} pixels") from error


def _parse_orientation(value: object) -> int:
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def _parse_avif_header(prefix: bytes) -> ImageHeader:
    """Read the ispe, irot and imir boxes. Tiles and thumbnails have smaller extents."""
    extents = re.findall(rb"\0\0\0\x14ispe\0{4}(.{8})", prefix, re.DOTALL)
    if not extents:
        raise ValueError("its AVIF header states no size")
    size = max((struct.unpack(">II", extent) for extent in extents), key=sum)
    rotation = re.search(rb"\0\0\0\tirot([\0-\3])", prefix)
    mirror = re.search(rb"\0\0\0\timir([\0\1])", prefix)
    orientations = _AVIF_ORIENTATIONS[mirror[1][0] if mirror else None]
    return ImageHeader(size, False, orientations[rotation[1][0] if rotation else 0])


def _read_tiff_directories(path: Path | str) -> Iterator[TiffImagePlugin.ImageFileDirectory_v2]:
    with Path(path).open("rb") as file:
        prefix = file.read(16)
        if not prefix.startswith(_TIFF_SIGNATURES):
            return
        is_bigtiff = b"+" in prefix[2:4]  # whose header has 16 bytes instead of 8
        prefix = prefix if is_bigtiff else prefix[:8]
        offset, visited = TiffImagePlugin.ImageFileDirectory_v2(prefix).next, set()
        while offset and offset not in visited:
            visited.add(offset)
            tags = TiffImagePlugin.ImageFileDirectory_v2(prefix)
            file.seek(offset)
            tags.load(file)
            if Tag.ImageWidth not in tags or Tag.ImageLength not in tags:  # truncated
                return
            yield tags
            offset = tags.next


def _parse_tiff_tags(tags: TiffImagePlugin.ImageFileDirectory_v2) -> ImageHeader:
    """Return the header for `tags`. Pillow reads tags lazily, so their file must still be open."""
    channel_count = int(tags.get(Tag.SamplesPerPixel, 1))
    layout = TiffLayout(
        channel_count,
        bits=int(tags.get(Tag.BitsPerSample, (1,))[0]),
        kind=_TIFF_SAMPLE_KINDS.get(tags.get(Tag.SampleFormat, (1,))[0], ""),
        is_planar=channel_count > 1 and tags.get(Tag.PlanarConfiguration) == _TIFF_SEPARATE_PLANES,
        is_white_zero=tags.get(Tag.PhotometricInterpretation) == _TIFF_WHITE_IS_ZERO,
    )
    size = int(tags[Tag.ImageWidth]), int(tags[Tag.ImageLength])
    is_8bit = layout.kind == "u" and layout.bits <= 8
    return ImageHeader(size, is_8bit, _parse_orientation(tags.get(Tag.Orientation)), layout)
