"""RTSP, HTTP and webcams, against servers on loopback."""

import errno
import itertools
import logging
import re
import signal
import socket
import ssl
import threading
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from urllib.request import HTTPSHandler, build_opener

import av
import numpy as np
import pytest
import trustme

from tests.helpers.support import tiny_detector
from tests.helpers.videos import (
    PASSWORD,
    RtspServer,
    WebServer,
    encode_video,
    list_reader_threads,
    read_image_number,
    wait_until,
)
from vda.data.decoding.address import Address, make_file_address
from vda.data.decoding.decoder import Decoder
from vda.data.frames import open_source, read_frames
from vda.data.frames.urls import parse_url
from vda.detection.detect import detect
from vda.errors import UserError
from vda.video.online_adapter import OnlineAdapter
from vda.video.stream import stream


@pytest.fixture(autouse=True)
def check_no_thread_or_password_leak(caplog, capfd, monkeypatch):
    """Fail if a reader thread outlives a test, or output has a password. All start with "hun"."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    caplog.set_level(logging.DEBUG)
    yield
    wait_until(lambda: not list_reader_threads())
    messages = [record.getMessage() for record in caplog.get_records("call")]
    assert not re.search(r"\bhun", "".join([*messages, *capfd.readouterr()]))


@pytest.fixture(scope="module")
def rtsp_server(tmp_path_factory):
    video = encode_video(
        tmp_path_factory.mktemp("rtsp") / "a.mp4", 1500, gop_size=5, max_b_frames=0
    )
    if not Path("/usr/bin/python3").exists() or not (server := RtspServer(video)).port:
        pytest.skip("needs GStreamer's RTSP server, which .ci/run installs")
    yield server
    server.kill()


@pytest.fixture
def web_server(tmp_path):
    yield from run_server(WebServer(tmp_path))


@pytest.fixture
def https_server(tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
    yield from run_server(WebServer(tmp_path, tls))


def run_server(server):
    with server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.is_streaming.set()
        server.shutdown()


def get_open_error(input):
    """Return the message of the error from opening `input`, after checking its redaction."""
    with pytest.raises(UserError) as error_info:
        open_source(input)
    assert error_info.value.__context__ is None and "hun" not in str(error_info.value)
    return str(error_info.value)


def test_rtsp_reconnects_to_a_restarted_server(rtsp_server, caplog):
    source = open_source(rtsp_server.make_url())
    assert (source.live, source.count) == (True, None)
    assert source.name == f"rtsp://***@127.0.0.1:{rtsp_server.port}/camera"
    with closing(source.frames()) as frames:
        before = list(itertools.islice(frames, 3))
        assert len({frame.number - read_image_number(frame.picture) for frame in before}) == 1
        rtsp_server.kill()
        wait_until(lambda: "Reconnecting" in caplog.text)
        rtsp_server.start()
        wait_until(lambda: "reconnected" in caplog.text)
        after = list(itertools.islice(frames, 3))
    assert (np.diff([frame[:2] for frame in before + after], axis=0) > 0).all()
    assert after[-1].number > read_image_number(after[-1].picture)


def test_failed_first_connection_reports_the_cause(rtsp_server, web_server, monkeypatch):
    av.logging.set_level(av.logging.DEBUG)  # at which FFmpeg would log the URLs
    assert "wrong user name or password" in get_open_error(rtsp_server.make_url("hunch"))
    assert "no such path" in get_open_error(rtsp_server.make_url(path="other?token=hunch"))
    assert "wrong user name or password" in get_open_error(
        web_server.make_url("private/camera", "admin:hunch@")
    )
    assert "no such path" in get_open_error(web_server.make_url("gone.mp4?pwd=hunch"))
    monkeypatch.setattr("vda.data.decoding.address.TIMEOUT", 0.2)
    with socket.socket() as silent_socket:
        silent_socket.bind(("127.0.0.1", 0))
        url = f"rtsp://admin:{PASSWORD}@127.0.0.1:{silent_socket.getsockname()[1]}/camera"
        assert "nothing is listening" in get_open_error(url)
        silent_socket.listen()
        assert "timed out" in get_open_error(url)


def test_ambiguous_urls_are_rejected_without_echoing_them():
    for text in "rtsp://a:12/hun@cam/1", "http://a:hun@cam.lan/b@c", "http://a:hun@cam/v?to=b@c":
        with pytest.raises(UserError, match=r"://\.\.\.: cannot tell where the password ends"):
            parse_url(text)
    assert "reads only rtsp" in get_open_error("ftp://a:hun@cam/1")
    assert "does not start with rtsp://" in get_open_error("admin:hun@cam/1")


def test_slow_consumer_gets_newest_frame_numbered_from_range_start(web_server):
    source = open_source(web_server.make_url("private/camera", f"admin:{PASSWORD}@"))
    frames = source.frames(range(90_001, 90_061))
    received = [next(frames)]
    wait_until(lambda: source.dropped >= 20 or not list_reader_threads())
    received += frames
    assert received[1].number > 90_020 and received[-1].number == 90_060
    assert all(frame.number == 90_000 + read_image_number(frame.picture) for frame in received)
    assert len(received) + source.dropped == 60


@pytest.mark.parametrize(
    ("part_type", "opening_boundary"), [("image/jpg", b"--frame\r\n"), ("image/jpeg", b"")]
)
def test_malformed_mjpeg_is_read(web_server, part_type, opening_boundary):
    web_server.part_type, web_server.opening_boundary = part_type, opening_boundary
    source = open_source(web_server.make_url("camera"))
    frames = list(source.frames(range(1, 9)))
    assert source.live and frames[-1].number == 8
    assert all(frame.number == read_image_number(frame.picture) for frame in frames)


def test_corrupt_file_containing_jpegs_is_not_opened_as_mjpeg(web_server, tmp_path):
    path = encode_video(tmp_path / "a.mp4", 5, "mjpeg", pix_fmt="yuvj420p")
    path.write_bytes(path.read_bytes().partition(b"moov")[0][:-4])
    assert "cannot read the video" in get_open_error(web_server.make_url("a.mp4"))


def test_the_rate_of_a_jittered_h265_stream_is_measured(tmp_path):
    jitter = np.random.default_rng(0).integers(-10, 11, 300)
    times_ms = (10 + np.arange(300) * 1000 // 15 + jitter).tolist()
    options = {"x265-params": "bframes=0:keyint=15:vui-timing-info=0:log-level=none"}
    video = encode_video(
        tmp_path / "a.mp4", 300, "libx265", times_ms, options=options, codec_tag="hvc1"
    )
    if not Path("/usr/bin/python3").exists() or not (server := RtspServer(video, "h265")).port:
        pytest.skip("needs GStreamer's RTSP server, which .ci/run installs")
    try:
        assert open_source(server.make_url()).rate == 15
    finally:
        server.kill()


def test_stalled_stream_reconnects_after_timeout(web_server, caplog, monkeypatch):
    monkeypatch.setattr("vda.data.decoding.address.TIMEOUT", 1)
    with closing(open_source(web_server.make_url("camera")).frames()) as frames:
        before = next(frames)
        web_server.is_streaming.clear()
        wait_until(lambda: "Reconnecting" in caplog.text)
        web_server.is_streaming.set()
        wait_until(lambda: "reconnected" in caplog.text)
        assert max(next(frames).seconds for _ in range(2)) > before.seconds + 1


def test_remote_file_is_finite_and_resumes_interrupted_download(web_server, tmp_path, caplog):
    path = encode_video(tmp_path / "a.mp4", 200, muxer_options={"movflags": "faststart"})
    web_server.truncate_offset = path.stat().st_size - 500
    source = open_source(web_server.make_url("a.mp4"))
    assert (source.live, source.count) == (False, 200)
    assert [read_image_number(frame.picture) for frame in source.frames()] == list(range(1, 201))
    assert "cut short" not in caplog.text


def test_hls_is_finite_with_endlist_and_paced_in_real_time_without(web_server, tmp_path):
    muxer_options = {"hls_time": "1", "hls_list_size": "0"}
    playlist = encode_video(tmp_path / "a.m3u8", 75, muxer_options=muxer_options, gop_size=25)
    source = open_source(web_server.make_url("a.m3u8"))
    assert (source.live, source.count, len(list(source.frames()))) == (False, 75, 75)
    playlist.write_text(playlist.read_text().replace("#EXT-X-ENDLIST", ""))
    source = open_source(web_server.make_url("a.m3u8"))
    frames = list(source.frames(range(1, 21)))
    assert source.live and len(frames) > 5
    assert all(frame.seconds == pytest.approx((frame.number - 1) / 25) for frame in frames)


def write_playlist(directory, entry):
    text = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{entry}\n#EXT-X-ENDLIST\n"
    (directory / "a.m3u8").write_text(text)
    return directory / "a.m3u8"


def test_playlist_cannot_mix_local_and_network_protocols(web_server, tmp_path):
    segment = encode_video(tmp_path / "a.ts", 5)
    assert (
        "cannot read" in get_open_error(write_playlist(tmp_path, web_server.make_url("a.ts")))
        and not web_server.requests
    )
    assert open_source(web_server.make_url("a.m3u8")).count == 5
    assert open_source(write_playlist(tmp_path, f"file:{segment}")).count == 5
    assert "cannot read" in get_open_error(web_server.make_url("a.m3u8"))


def test_webcam_source_is_live(monkeypatch):
    camera = Address("webcam 0", "testsrc=size=64x48:rate=50,realtime", {}, "lavfi")
    monkeypatch.setattr("vda.data.frames.opening.make_webcam_address", {0: camera}.get)
    source = open_source("0")
    *_, last_frame = source.frames(range(1, 6))
    assert (source.live, source.rate, last_frame.number, last_frame.picture.shape) == (
        True,
        50,
        5,
        (48, 64, 3),
    )


def test_eagain_is_retried_until_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr("vda.data.decoding.decoder.TIMEOUT", 0.5)
    decoder = Decoder(make_file_address(encode_video(tmp_path / "a.mp4", 5)))
    with decoder.container as file:
        packets = file.demux(decoder.stream)

        def demux(stream):
            yield from itertools.islice(packets, 1)
            raise av.error.BlockingIOError(errno.EAGAIN, "try again")

        decoder.container = SimpleNamespace(demux=demux)
        assert sum(bool(decoded.frame) for decoded in decoder.decode()) == 5
    assert decoder.read_error == "try again"


def test_missing_webcam_on_windows_is_reported(monkeypatch):
    def fail_to_enumerate(format):
        raise av.error.OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr("vda.data.decoding.address.sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(av, "enumerate_input_devices", fail_to_enumerate)
    with pytest.raises(UserError, match="webcam 0: found no webcam"):
        open_source("0")


@pytest.mark.parametrize(
    "muxer_options",
    [{}, {"hls_segment_type": "fmp4"}, {"hls_flags": "single_file"}, {"hls_enc": "1"}],
    ids=["mpegts", "fragments", "byte ranges", "encrypted"],
)
def test_hls_over_https_trusts_the_same_certificates_for_segments(
    https_server, tmp_path, muxer_options
):
    muxer_options = muxer_options | {
        "hls_time": "1",
        "hls_list_size": "0",
        "hls_enc_key_url": f"{tmp_path}/key",
    }
    playlist = encode_video(tmp_path / "a.m3u8", 75, muxer_options=muxer_options, gop_size=25)
    url = https_server.make_url("private/a.m3u8", f"admin:{PASSWORD}@")
    playlist.write_text(playlist.read_text().replace(f"{tmp_path}/", ""))
    source = open_source(url)
    assert not source.live
    assert [read_image_number(frame.picture) for frame in source.frames()] == list(range(1, 76))
    playlist.write_text(playlist.read_text().replace("#EXT-X-ENDLIST", ""))
    source = open_source(url)
    assert source.live and list(source.frames(range(1, 4)))


def test_https_playlist_follows_redirects_but_cannot_open_local_files(
    https_server, tmp_path, monkeypatch
):
    segment = encode_video(tmp_path / "a.ts", 5)
    write_playlist(tmp_path, "a.ts")
    # An earlier call of urlopen leaves a global opener that does not trust this certificate.
    empty_ca_handler = HTTPSHandler(context=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    monkeypatch.setattr("urllib.request._opener", build_opener(empty_ca_handler))
    assert open_source(https_server.make_url("old/moved.m3u8")).count == 5
    assert "(401)" in get_open_error(https_server.make_url("private/a.m3u8", "admin:hunch@"))
    write_playlist(tmp_path, f"file:{segment}")
    assert "cannot read" in get_open_error(https_server.make_url("a.m3u8"))
    monkeypatch.delenv("SSL_CERT_FILE")
    assert "SSL_CERT_FILE" in get_open_error(https_server.make_url("a.m3u8"))


def test_detect_writes_live_frames_unbuffered_and_stops_on_sigint(
    web_server, tmp_path, caplog, monkeypatch
):
    detector, batch_sizes, file_snapshots = tiny_detector(), [], []
    encode_batch, path = detector.encode, tmp_path / "detections.txt"
    monkeypatch.setattr("vda.detection.detect.load_predictor", lambda *_: detector)

    def record_batch(batch):
        batch_sizes.append(len(batch.pixels))
        if len(batch_sizes) == 3:
            file_snapshots.append(path.read_text())
            threading.Timer(0.2, interrupt).start()
        return encode_batch(batch)

    def interrupt():
        web_server.is_streaming.clear()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    monkeypatch.setattr(detector, "encode", record_batch)
    previous_handler = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a shell may ignore it
    assert (
        detect("model", web_server.make_url("private/camera", f"admin:{PASSWORD}@"), tmp_path)
        == path
    )
    signal.signal(signal.SIGINT, previous_handler)
    web_server.is_streaming.set()
    assert set(batch_sizes) == {1} and file_snapshots[0].endswith("-1\n")
    assert np.loadtxt(path, delimiter=",", ndmin=2).shape[1] == 10
    assert "frames, dropped" in caplog.text


def test_stream_adapts_to_live_source_without_writing_the_password(
    web_server, trained_run, large_toy_data, tmp_path, monkeypatch
):
    frames = read_frames(large_toy_data / "clear/val/video.mp4")
    foggy_images = [(image * 0.2 + 170).astype(np.uint8) for _, image in frames]
    web_server.make_image = lambda number: foggy_images[number // 4 % len(foggy_images)]
    observe = OnlineAdapter.learn_from_frame

    def observe_until_adapted(adapter, *arguments):
        if adapter.is_adapted:
            raise KeyboardInterrupt
        observe(adapter, *arguments)

    monkeypatch.setattr(OnlineAdapter, "learn_from_frame", observe_until_adapted)
    url, output_directory = (
        web_server.make_url("private/camera", f"admin:{PASSWORD}@"),
        tmp_path / "out",
    )
    metrics = stream(trained_run, url, output_directory, frames=range(1, 30_000))
    last_frame = np.loadtxt(output_directory / "detections.txt", delimiter=",")[-1, 0]
    assert metrics["adapted"] and metrics["frames"] + metrics["dropped"] >= last_frame
    text_files = [
        file
        for file in output_directory.rglob("*.*")
        if file.suffix not in (".mp4", ".safetensors")
    ]
    assert len(text_files) > 5
    assert not any(
        re.search("admin:|" + re.escape(PASSWORD), file.read_text()) for file in text_files
    )
