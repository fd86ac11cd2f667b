"""Small test videos whose frames encode their frame numbers, and loopback servers for them."""

import base64
import itertools
import ssl
import subprocess
import threading
import time
from contextlib import suppress
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import av
import numpy as np

from vda.data.frames import open_source
from vda.data.images import encode_jpeg

PASSWORD = "hun@ter:b/x#y%z"
BT709 = 1  # FFmpeg's AVCOL_SPC_BT709
WAIT_TIMEOUT_SECONDS = 60


def make_numbered_image(number, size=(64, 48)):
    """Return an RGB image of eight black or white bars, which are the low bits of `number`."""
    bits = number >> (np.arange(size[0]) * 8 // size[0]) & 1
    return np.broadcast_to(255 * bits[:, None], (size[1], size[0], 3)).astype(np.uint8, order="C")


def read_image_number(image):
    """Return the number that `make_numbered_image` encoded in `image`."""
    centres = (np.arange(8) * 2 + 1) * image.shape[1] // 16
    return int((image[len(image) // 2, centres, 1] > 127) @ (1 << np.arange(8)))


def encode_video(
    path,
    images,
    codec="libx264",
    times_ms=None,
    configure_stream=None,
    muxer_options=None,
    **codec_attributes,
):
    """Write a video and return its `path`.

    Args:
        path: The output file.
        images: RGB images, or a count of numbered images to generate, from 1.
        codec: The name of the FFmpeg encoder.
        times_ms: The timestamps in milliseconds. The default is 25 frames per second.
        configure_stream: A function that is called with the stream before encoding.
        muxer_options: FFmpeg's container options.
        **codec_attributes: Attributes of the codec context, except `format`, which is the
            container format, and `options`, which are the encoder's options.
    """
    if isinstance(images, int):
        images = [make_numbered_image(number) for number in range(1, images + 1)]
    with av.open(
        path, "w", codec_attributes.pop("format", None), container_options=muxer_options
    ) as container:
        stream = container.add_stream(codec, 25, codec_attributes.pop("options", {}))
        context = stream.codec_context
        context.height, context.width = images[0].shape[:2]
        context.time_base = Fraction(1, 1000 if times_ms else 25)
        for name, value in codec_attributes.items():
            setattr(context, name, value)
        if configure_stream:
            configure_stream(stream)
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(image, format="rgb24").reformat(
                format=context.pix_fmt or "yuv420p",
                dst_colorspace="ITU709" if context.colorspace == BT709 else "ITU601",
                dst_color_range=context.color_range,
            )
            frame.pts, frame.time_base = times_ms[index] if times_ms else index, context.time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def get_packet_slices(path):
    """Return the byte range of each video packet in the file `path`, in presentation order."""
    with av.open(path) as container:
        packets = [packet for packet in container.demux(video=0) if packet.size]
        packets.sort(key=lambda packet: packet.pts)
        return [slice(packet.pos, packet.pos + packet.size) for packet in packets]


def corrupt_packets(path, indices):
    """Overwrite the packets of the zero-based frame `indices` in the video file `path`."""
    content, packet_slices = np.fromfile(path, np.uint8), get_packet_slices(path)
    for index in indices:
        content[packet_slices[index]] = 0x7F
    content.tofile(path)


def read_first_image(path):
    """Return the image of the first frame of the video file `path`."""
    return next(open_source(path).frames()).picture


def list_reader_threads():
    """Return the live prefetch threads of all frame sources."""
    return [thread for thread in threading.enumerate() if thread.name == "vda-frames"]


def wait_until(condition):
    """Poll `condition` until it is true, and fail after WAIT_TIMEOUT_SECONDS."""
    deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class RtspServer:
    """Serves `video` over RTSP in a subprocess. `port` is 0 if GStreamer is not installed."""

    def __init__(self, video, codec="h264"):
        self.video, self.codec, self.port = video, codec, 0
        self.start()

    def start(self):
        script = Path(__file__).with_name("rtsp_server.py")
        command = ["/usr/bin/python3", "-I", script, self.video, str(self.port), "admin", PASSWORD]
        self.process = subprocess.Popen([*command, self.codec], stdout=subprocess.PIPE)
        with self.process.stdout as output:
            self.port = int(output.readline() or 0)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def make_url(self, password=PASSWORD, path="camera"):
        return f"rtsp://admin:{password}@127.0.0.1:{self.port}/{path}"


class WebServer(ThreadingHTTPServer):
    """Serves the files of `directory`, and MJPEG at /camera while `is_streaming` is set.

    Paths under /private/ need the password, and moved.m3u8 redirects to /a.m3u8. A download from
    byte 0 is cut off at `truncate_offset`.
    """

    def __init__(self, directory, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.scheme = "https" if tls else "http"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.directory, self.requests, self.truncate_offset = directory, [], None
        self.make_image = make_numbered_image
        self.part_type, self.opening_boundary = "image/jpeg", b"--frame\r\n"
        self.is_streaming = threading.Event()
        self.is_streaming.set()

    def make_url(self, path, userinfo=""):
        return f"{self.scheme}://{userinfo}127.0.0.1:{self.server_port}/{path}"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        authorization = "Basic " + base64.b64encode(f"admin:{PASSWORD}".encode()).decode()
        file = self.server.directory / self.path.partition("?")[0].rpartition("/")[2]
        with suppress(ConnectionError, ssl.SSLError):
            if self.path.startswith("/private/") and self.headers["Authorization"] != authorization:
                self._send_headers(401, {"WWW-Authenticate": 'Basic realm="camera"'})
            elif file.name == "moved.m3u8":
                self._send_headers(302, {"Location": "/a.m3u8"})
            elif file.name == "camera":
                self._send_mjpeg()
            elif file.is_file() and not self.path.startswith("/old/"):
                self._send_file(file.read_bytes())
            else:
                self._send_headers(404, {})

    def _send_mjpeg(self):
        self._send_headers(200, {"Content-Type": "multipart/x-mixed-replace;boundary=frame"})
        for number in itertools.count(1):
            self.server.is_streaming.wait()
            jpeg = encode_jpeg(self.server.make_image(number))
            boundary = self.server.opening_boundary if number == 1 else b"--frame\r\n"
            part_headers = (
                f"Content-Type: {self.server.part_type}\r\nContent-Length: {len(jpeg)}\r\n\r\n"
            )
            self.wfile.write(boundary + part_headers.encode() + jpeg + b"\r\n")
            time.sleep(0.01)

    def _send_file(self, content):
        first, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
        start, end = int(first), int(last) + 1 if last else len(content)
        content_range = f"bytes {start}-{end - 1}/{len(content)}"
        self._send_headers(206, {"Content-Range": content_range, "Content-Length": end - start})
        self.wfile.write(content[start:end][: None if start else self.server.truncate_offset])

    def _send_headers(self, status, headers):
        self.send_response(status)
        for name, value in (headers | {"Connection": "close"}).items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass
