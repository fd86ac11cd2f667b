"""Frame sources for video files and image directories."""

import json
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest

from tests.helpers.support import tiny_detector
from tests.helpers.videos import (
    corrupt_packets,
    encode_video,
    get_packet_slices,
    list_reader_threads,
    make_numbered_image,
    read_image_number,
    wait_until,
)
from vda.data.decoding.conversion import FrameConverter
from vda.data.decoding.decoder import Decoder
from vda.data.frames import open_source
from vda.data.images import encode_jpeg, write_image
from vda.detection.detect import detect
from vda.errors import UserError

FASTSTART = {"movflags": "faststart"}


def read_number_pairs(source, *frame_range):
    """Return each frame's number, paired with the number that its image encodes."""
    return [
        (frame.number, read_image_number(frame.picture)) for frame in source.frames(*frame_range)
    ]


def make_number_pairs(numbers):
    return [(number, number) for number in numbers]


@pytest.mark.parametrize(
    ("name", "format", "codec"),
    [
        ("A.MP4", "mp4", "libx264"),
        ("a.dav", "mpegts", "libx264"),
        ("no suffix", "matroska", "libx264"),
        ("a.264", "h264", "libx264"),
        ("a.avi", "avi", "libx264"),
        ("a.avi", "avi", "mpeg4"),
        ("a.mpg", "mpeg", "mpeg2video"),
        ("a.webm", "webm", "libvpx"),
        ("a.wmv", "asf", "wmv2"),
        ("a.asf", "asf", "libx264"),
    ],
)
def test_video_file_is_read_completely_and_repeatably(tmp_path, caplog, name, format, codec):
    source = open_source(encode_video(tmp_path / name, 70, codec, format=format, gop_size=20))
    assert (source.live, source.count, source.rate) == (False, 70, 25)
    assert read_number_pairs(source) == read_number_pairs(source) == make_number_pairs(range(1, 71))
    assert [frame.seconds for frame in source.frames()] == pytest.approx(np.arange(70) / 25)
    assert read_number_pairs(source, range(60, 99, 4)) == make_number_pairs([60, 64, 68])
    assert not source.dropped and not caplog.records


@pytest.mark.parametrize("x264_setting", ["open-gop=0", "open-gop=1", "intra-refresh=1"])
def test_seeking_gives_the_same_images_as_sequential_decoding(tmp_path, x264_setting):
    noise = np.random.default_rng(0).integers(0, 255, (48, 260, 3), np.uint8)
    images = [noise[:, offset : offset + 160].copy() for offset in range(90)]
    options = {"x264-params": f"keyint=30:scenecut=0:{x264_setting}"}
    source = open_source(encode_video(tmp_path / "a.mp4", images, options=options))
    all_frames = list(source.frames())
    for first in 30, 47, 61, 78:
        [frame] = source.frames(range(first, first + 1))
        np.testing.assert_equal(frame, all_frames[first - 1])


def test_frames_outside_the_range_are_not_converted_and_rarely_decoded(tmp_path, monkeypatch):
    source = open_source(encode_video(tmp_path / "a.mp4", 200, gop_size=40))
    decoded_numbers, converted_numbers = [], []
    decode, convert = Decoder.decode, FrameConverter.__call__

    def record_decode(decoder, *args):
        for decoded in decode(decoder, *args):
            if decoded.frame:
                decoded_numbers.append(decoded.number)
            yield decoded

    def record_convert(converter, decoded):
        converted_numbers.append(decoded.number)
        return convert(converter, decoded)

    monkeypatch.setattr(Decoder, "decode", record_decode)
    monkeypatch.setattr(FrameConverter, "__call__", record_convert)
    assert read_number_pairs(source, range(180, 191, 5)) == make_number_pairs([180, 185, 190])
    assert converted_numbers == [180, 185, 190] and len(decoded_numbers) < 80


def test_variable_frame_rate_timestamps_are_preserved(tmp_path):
    times_ms = [0, 40, 50, 400, 440, 1500]
    frames = open_source(encode_video(tmp_path / "a.mkv", 6, times_ms=times_ms)).frames()
    assert [(frame.number, round(frame.seconds * 1000)) for frame in frames] == list(
        enumerate(times_ms, 1)
    )


def test_raw_stream_uses_the_frame_rate_of_its_codec_header(tmp_path):
    options = {"x264-params": "force-cfr=1:fps=10"}
    source = open_source(encode_video(tmp_path / "a.h264", 5, options=options))
    assert source.rate == 10
    assert [frame.seconds for frame in source.frames()] == pytest.approx(np.arange(5) / 10)


def test_cover_art_stream_is_skipped(tmp_path):
    content = encode_video(tmp_path / "a.mp4", 9).read_bytes()

    def make_box(name, body):
        return (8 + len(body)).to_bytes(4) + name + body

    cover_art = make_box(
        b"covr",
        make_box(b"data", (13).to_bytes(4) + bytes(4) + encode_jpeg(make_numbered_image(99))),
    )
    start = content.rindex(b"moov") - 4
    moov_box = make_box(
        b"moov", make_box(b"udta", make_box(b"ilst", cover_art)) + content[start + 8 :]
    )
    (path := tmp_path / "b.mp4").write_bytes(content[:start] + moov_box)
    with av.open(path) as container:
        assert [stream.codec_context.name for stream in container.streams.video] == [
            "mjpeg",
            "h264",
        ]
    assert read_number_pairs(open_source(path)) == make_number_pairs(range(1, 10))


def test_size_change_and_timestamp_discontinuity_are_handled(tmp_path):
    larger = [make_numbered_image(number, (128, 96)) for number in range(11, 21)]
    parts = encode_video(tmp_path / "1.ts", 10), encode_video(tmp_path / "2.ts", larger)
    (tmp_path / "a.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    source = open_source(tmp_path / "a.ts")
    assert read_number_pairs(source) == make_number_pairs(range(1, 21))
    assert [len(frame.picture) for frame in source.frames()] == [48] * 10 + [96] * 10
    assert [frame.seconds for frame in source.frames()] == pytest.approx(np.arange(20) / 25)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_truncated_file_yields_intact_frames_and_warns_once(tmp_path, caplog, name):
    muxer_options = FASTSTART if name == "a.mp4" else None
    path = encode_video(tmp_path / name, 40, muxer_options=muxer_options, max_b_frames=0)
    path.write_bytes(path.read_bytes()[: get_packet_slices(path)[25].start + 6])
    source = open_source(path)
    assert read_number_pairs(source) == read_number_pairs(source) == make_number_pairs(range(1, 26))
    assert len(caplog.messages) == 1 and f"{name}: is cut short" in caplog.text


def test_partial_mpegts_packet_is_reported_as_truncation(tmp_path, caplog):
    path = encode_video(tmp_path / "a.ts", 40, max_b_frames=0)
    path.write_bytes(path.read_bytes()[: get_packet_slices(path)[25].start + 1])
    assert (
        read_number_pairs(open_source(path)) == make_number_pairs(range(1, 26))
        and "is cut short" in caplog.text
    )


@pytest.mark.parametrize(
    ("codec", "pixel_format", "size"),
    [
        ("libx264", "yuv420p", (64, 48)),
        ("libx264", "yuv420p", (1296, 720)),
        ("mjpeg", "yuvj420p", (64, 48)),
    ],
)
def test_corrupt_frames_are_counted_without_renumbering_later_frames(
    tmp_path, caplog, codec, pixel_format, size
):
    images = [make_numbered_image(number, size) for number in range(1, 17)]
    options = {"x264-params": "keyint=4:scenecut=0:bframes=0"} if codec == "libx264" else {}
    path = encode_video(tmp_path / "a.mp4", images, codec, pix_fmt=pixel_format, options=options)
    corrupt_packets(path, [3, 7])
    source = open_source(path)
    assert (
        read_number_pairs(source)
        == read_number_pairs(source)
        == make_number_pairs(number for number in range(1, 17) if number not in (4, 8))
    )
    assert source.dropped == 2 and caplog.messages == [f"{path}: skipped 2 corrupt frames"]

    corrupt_packets(path, range(16))
    with pytest.raises(UserError, match=r"a\.mp4: cannot read the video: no frame can be decoded"):
        open_source(path)


def test_non_utf8_metadata_is_accepted(tmp_path):
    path = encode_video(tmp_path / "a.avi", 3)
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"\xff\xfe\xe9\xe9"))
    assert open_source(path).count == 3


def test_concatenated_jpegs_are_read_as_video(tmp_path):
    path = encode_video(tmp_path / "a.mjpeg", 5, "mjpeg", pix_fmt="yuvj420p")
    assert read_number_pairs(open_source(path)) == make_number_pairs(range(1, 6))


def test_frame_over_the_pixel_limit_is_rejected(tmp_path):
    (tmp_path / "a.y4m").write_bytes(b"YUV4MPEG2 W12000 H12000 F25:1 C420\nFRAME\n" + bytes(99))
    with pytest.raises(UserError, match="limit of 100,000,000 pixels"):
        open_source(tmp_path / "a.y4m")


def test_closing_the_iterator_stops_the_prefetch_thread(tmp_path):
    frames = open_source(encode_video(tmp_path / "a.mp4", 40)).frames()
    next(frames)
    assert list_reader_threads()
    frames.close()
    wait_until(lambda: not list_reader_threads())


def test_directory_is_read_in_natural_order_skipping_corrupt_images(tmp_path, caplog, monkeypatch):
    for number in range(1, 12):
        write_image(tmp_path / f"0/img1/{number}.png", make_numbered_image(number))
    (tmp_path / "0/img1/3.png").write_text("no image")
    monkeypatch.chdir(tmp_path)
    source = open_source("0")  # a directory takes precedence over a webcam
    assert (
        read_number_pairs(source)
        == read_number_pairs(source)
        == make_number_pairs([1, 2, *range(4, 12)])
    )
    assert (source.count, source.dropped, len(caplog.messages)) == (11, 1, 1)

    write_image(tmp_path / "0/cover.png", make_numbered_image(0))
    (tmp_path / "0/seqinfo.ini").write_text("[Sequence]\nimDir=img1\nframeRate=10\n")
    [frame] = open_source("0").frames(range(11, 99))
    assert (frame.seconds, read_image_number(frame.picture)) == (1, 11)


def test_open_source_does_not_import_torch(tmp_path):
    code = "import sys, vda.data.frames as f; f.open_source(sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.check_output(
        [sys.executable, "-c", code, encode_video(tmp_path / "a.mp4", 1)]
    )
    assert b"av" in loaded.split() and b"torch" not in loaded.split()


def test_detect_numbers_directory_images_in_natural_order(tmp_path, monkeypatch):
    monkeypatch.setattr("vda.detection.detect.load_predictor", lambda *_: tiny_detector())
    for number in 1, 2, 10:
        write_image(tmp_path / f"images/{number}.png", make_numbered_image(number))
    detections = json.loads(
        detect("model", tmp_path / "images", tmp_path, frames=range(2, 3)).read_text()
    )
    assert [Path(image["file_name"]).name for image in detections["images"]] == ["2.png"]


def test_detect_writes_source_frame_numbers_and_selected_classes(tmp_path, monkeypatch):
    monkeypatch.setattr("vda.detection.detect.load_predictor", lambda *_: detector)
    detector, video = (
        tiny_detector(),
        encode_video(tmp_path / "a.mp4", 6, "mjpeg", pix_fmt="yuvj420p"),
    )
    corrupt_packets(video, [2])

    def detect_rows(*classes):
        path = detect("model", video, tmp_path, classes, range(1, 99, 2), overwrite=True)
        return np.loadtxt(path, delimiter=",")

    all_rows, person_rows = detect_rows("car", "person"), detect_rows("person")
    assert set(all_rows[:, 0]) == {1, 5} and set(person_rows[:, 7]) == {1}
    np.testing.assert_array_equal(person_rows[:, :7], all_rows[all_rows[:, 7] == 2, :7])
