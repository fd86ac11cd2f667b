"""Image files: formats, orientation, pages, truncation, and skipped files."""

import struct

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from tests.helpers.videos import make_numbered_image, read_image_number
from vda.data.dataset import DatasetBuilder
from vda.data.formats import read_unlabelled
from vda.data.frames import open_source
from vda.data.images import (
    IMAGE_SUFFIXES,
    UnreadableImageError,
    check_images,
    find_image_errors,
    is_size_before_exif,
    list_images,
    read_image,
    read_image_size,
    write_image,
)
from vda.evaluation.inspection import inspect

Tag = ExifTags.Base
QUADRANTS = np.kron([[0, 85], [170, 255]], np.ones((32, 48))).astype(np.uint8)


def make_exif(orientation):
    exif = Image.Exif()
    exif[Tag.Orientation] = orientation
    return exif


def apply_orientation_with_pillow(pixels, orientation):
    image = Image.fromarray(pixels)
    image.info["exif"] = make_exif(orientation).tobytes()
    return np.array(ImageOps.exif_transpose(image))


def write_tiff(path, pixels, photometric, is_planar=False):
    """Write `pixels` (H, W, C) as an uncompressed TIFF with one strip per plane."""
    height, width, channel_count = pixels.shape
    content = (pixels.transpose(2, 0, 1) if is_planar else pixels).tobytes()
    strip_count = channel_count if is_planar else 1
    strip_size = len(content) // strip_count
    tags = {
        Tag.ImageWidth: [width],
        Tag.ImageLength: [height],
        Tag.BitsPerSample: [8 * pixels.itemsize] * channel_count,
        Tag.Compression: [1],
        Tag.PhotometricInterpretation: [photometric],
        Tag.StripOffsets: [8 + index * strip_size for index in range(strip_count)],
        Tag.SamplesPerPixel: [channel_count],
        Tag.RowsPerStrip: [height],
        Tag.StripByteCounts: [strip_size] * strip_count,
        Tag.PlanarConfiguration: [2 if is_planar else 1],
        Tag.SampleFormat: [3 if pixels.dtype.kind == "f" else 1],
    }
    entries = b""
    for tag, values in tags.items():
        field = values[0] if len(values) == 1 else 8 + len(content)
        content += np.array(values, "<u4").tobytes()
        entries += struct.pack("<HHII", tag, 4, len(values), field)
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    path.write_bytes(b"II*\0" + struct.pack("<I", 8 + len(content)) + content + directory)
    return path


def skip_unless_supported(suffix):
    if suffix in (".avif", ".gif") and not cv2.haveImageWriter(suffix):
        pytest.skip(f"this OpenCV has no {suffix}")


@pytest.mark.parametrize("suffix", [".jfif", ".JPE", ".avif", ".gif", ".jp2", ".pnm"])
def test_less_common_formats_are_read(tmp_path, suffix):
    skip_unless_supported(suffix)
    expected = np.dstack([QUADRANTS, QUADRANTS[::-1], QUADRANTS])
    expected[..., 2] //= 2
    path = tmp_path / f"a{suffix}"
    if suffix == ".avif":
        write_image(path, expected)
    else:
        Image.fromarray(expected).save(path)
    assert list_images(tmp_path) == ([path.as_posix()], [])
    assert read_image_size(path) == (96, 64)
    assert np.abs(read_image(path) - expected.astype(int)).mean() < 3


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("suffix", "dtype"),
    [
        *[(suffix, np.uint8) for suffix in (".jpg", ".png", ".webp", ".tif")],
        *[(".png", np.uint16), (".tif", np.uint16), (".tif", np.float32)],
    ],
)
def test_header_and_pixels_follow_exif_orientation(tmp_path, suffix, dtype, orientation):
    path = tmp_path / f"a{suffix}"
    Image.fromarray(QUADRANTS.astype(dtype)).save(path, exif=make_exif(orientation))
    expected = apply_orientation_with_pillow(QUADRANTS, orientation)
    assert read_image_size(path) == expected.shape[::-1]
    assert np.abs(read_image(path)[..., 0] - expected.astype(int)).mean() < 3
    assert is_size_before_exif(path, (96, 64)) == (orientation > 4)


@pytest.mark.skipif(".avif" not in IMAGE_SUFFIXES, reason="this OpenCV has no AVIF")
@pytest.mark.parametrize("orientation", range(1, 9))
def test_avif_rotation_and_mirroring_are_applied(tmp_path, orientation):
    if not hasattr(cv2, "imwriteWithMetadata"):
        pytest.skip("this OpenCV writes no EXIF")
    exif = np.frombuffer(make_exif(orientation).tobytes()[6:], np.uint8)  # libavif adds the boxes
    path = tmp_path / "a.avif"
    cv2.imwriteWithMetadata(str(path), QUADRANTS, [cv2.IMAGE_METADATA_EXIF], [exif])
    expected = apply_orientation_with_pillow(QUADRANTS, orientation)
    assert read_image_size(path) == expected.shape[::-1]
    assert np.abs(read_image(path)[..., 0] - expected.astype(int)).mean() < 3


def test_size_mismatch_error_mentions_exif_rotation(tmp_path):
    builder = DatasetBuilder("labels.json")
    for name, size in ("a.jpg", (96, 64)), ("b.jpg", (90, 60)), ("c.jpg", (64, 96)):
        Image.fromarray(QUADRANTS).save(tmp_path / name, exif=make_exif(6))
        builder.add_image(str(tmp_path / name), size)
    errors = dict(find_image_errors(builder.build()))
    assert {index: "EXIF rotation" in message for index, message in errors.items()} == {
        0: True,
        1: False,
    }


def test_tiff_layouts_unsupported_by_opencv_are_decoded_or_rejected(tmp_path):
    grey = QUADRANTS.astype(np.uint16)[..., None] + 29000
    colour, expected = np.dstack([grey, grey[::-1], grey[:, ::-1]]), QUADRANTS
    image = read_image(write_tiff(tmp_path / "a.tiff", colour, 2, is_planar=True))
    np.testing.assert_array_equal(image, colour - 29000)
    with_alpha = write_tiff(tmp_path / "b.tif", np.dstack([grey, grey * 0 + 65535]), 1)
    np.testing.assert_array_equal(read_image(with_alpha)[..., 0], expected)
    white_is_zero = write_tiff(tmp_path / "c.TIF", grey, 0)
    np.testing.assert_array_equal(read_image(white_is_zero)[..., 0], 255 - expected)
    with pytest.raises(UnreadableImageError, match=r"d\.tif: .* 3 channels of 32 bits is not supp"):
        read_image(write_tiff(tmp_path / "d.tif", colour.astype("f4"), 2, is_planar=True))


def test_skipped_files_are_counted(tmp_path, caplog):
    write_image(tmp_path / "a.png", make_numbered_image(1))
    skipped = ["b.HEIC", "c.mp4", "d", "sub/e.raw"]
    (tmp_path / "sub").mkdir()
    for name in *skipped, "notes.md", "Thumbs.db", "._a.png", "README", "a.xmp":
        (tmp_path / name).write_bytes(b"content")
    assert list_images(tmp_path).skipped == [(tmp_path / name).as_posix() for name in skipped]
    assert len(list_images(tmp_path, deep=False).skipped) == 3
    assert open_source(tmp_path).count == 1
    assert len(caplog.messages) == 1 and "skipped 4 files" in caplog.text


@pytest.mark.parametrize("suffix", [".tif", ".gif", ".png"])
def test_later_pages_are_counted_or_read_as_frames(tmp_path, caplog, suffix):
    skip_unless_supported(suffix)
    (directory := tmp_path / "images").mkdir()
    first, *others = (Image.fromarray(make_numbered_image(number)) for number in range(1, 6))
    first.save(path := directory / f"a{suffix}", save_all=True, append_images=others, duration=100)
    source = open_source(path)
    assert [read_image_number(frame.picture) for frame in source.frames()] == [1, 2, 3, 4, 5]
    assert (source.count, source.rate) == (5, 25 if suffix == ".tif" else 10)
    assert not caplog.messages
    assert [read_image_number(frame.picture) for frame in open_source(directory).frames()] == [1]
    check_images(read_unlabelled(directory))
    assert caplog.text.count("left out 4 later pages of 1 ") == 2
    summary = inspect(directory, tmp_path / "sheet.png").summary()
    assert summary.count("left out 4 later pages of 1 ") == 1


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".bmp"])
def test_inspect_reports_truncated_image_outside_the_contact_sheet(tmp_path, suffix):
    noise = np.random.default_rng(0).integers(0, 255, (48, 64, 3), np.uint8)
    paths = [tmp_path / f"images/{index:02}{suffix}" for index in range(30)]
    for path in paths:
        write_image(path, noise)
    paths[3].write_bytes(paths[3].read_bytes() + b"a trailer")
    paths[29].write_bytes(paths[29].read_bytes()[:-1000])
    summary = inspect(tmp_path / "images", tmp_path / "sheet.png").summary()
    assert f"1 images are unusable, such as {paths[29]}" in summary


@pytest.mark.parametrize(
    "content", [None, b"", b"text", b"II*\0\xff\xff\0\0", b"P5 20000 9000 255 "]
)
def test_missing_or_corrupt_image_raises_unreadable_image_error(tmp_path, content):
    if content is not None:
        (tmp_path / "a.png").write_bytes(content)
    for read in read_image_size, read_image:
        with pytest.raises(UnreadableImageError, match=r"a\.png: "):
            read(tmp_path / "a.png")
