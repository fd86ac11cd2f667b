"""The FFmpeg arguments that open a file, a URL or a webcam, with a protocol whitelist for each."""

import errno
import ssl
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer

from vda.data.decoding.playlists import is_https_playlist, open_playlist
from vda.data.images import MAX_PIXELS
from vda.errors import UserError, convert_to_user_error

TIMEOUT = 10.0  # seconds without data after which a connection counts as lost

# Cameras write metadata that is not UTF-8. PyAV 19, which needs Python 3.12, accepts it by default.
_METADATA_KWARGS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__ < "19" else {}
# In microseconds. The first JPEG already determines all stream parameters.
_RAW_JPEG_OPTIONS = {"analyzeduration": "1"}
_ERROR_DESCRIPTIONS = {
    av.error.HTTPUnauthorizedError: "wrong user name or password (401)",
    av.error.HTTPForbiddenError: "access is forbidden (403)",
    av.error.HTTPNotFoundError: "the server has no such path (404)",
    av.error.ConnectionRefusedError: "nothing is listening at that address and port",
    av.error.ExitError: "timed out",
    av.error.TimeoutError: "timed out",
}


@dataclass(frozen=True)
class Address:
    """The location of a video, and the options that FFmpeg opens it with.

    Attributes:
        name: The name for messages, without credentials.
        target: The path, URL or device that is passed to FFmpeg. It may contain credentials.
        options: FFmpeg's protocol and demuxer options.
        format: FFmpeg's input format for a capture device, or None to detect the format.
        is_remote: Whether `target` is a URL.
    """

    name: str
    target: str = field(repr=False)
    options: dict[str, str]
    format: str | None = None
    is_remote: bool = False

    def open_container(self) -> InputContainer:
        """Return the opened container. Raise UserError unless it has a decodable video stream."""
        av.logging.set_level(None)  # FFmpeg's log messages contain unredacted URLs
        start_time = time.monotonic()
        try:
            if is_https_playlist(self.target):
                container = open_playlist(self._open_target, self.target, TIMEOUT)
            elif self.target.startswith(("http:", "https:")):
                container = self._open_http()
            else:
                container = self._open_target(self.target, self.format, {})
        except av.FFmpegError as error:
            reason = describe_ffmpeg_error(error)
            # The RTSP demuxer reports a timeout as "invalid data".
            if self.is_remote and time.monotonic() - start_time >= TIMEOUT:
                reason = f"timed out, after {TIMEOUT:g} seconds without a response"
            elif self.target.startswith(("https", "rtsps")) and error.errno == errno.EIO:
                reason += ". If its certificate is self-signed, set SSL_CERT_FILE to its path."
        else:
            streams = list_video_streams(container)
            if streams and streams[0].codec_context:
                return container
            reason = "no decoder for its codec" if streams else "it has no video stream"
            container.close()
        # Raised outside the handler, since PyAV's error contains the password and would be chained.
        raise self.make_read_error(reason)

    def make_read_error(self, reason: str) -> UserError:
        """Return the error that reports this video as unreadable for `reason`."""
        return UserError(f"{self.name}: cannot read the video: {reason}")

    def _open_http(self) -> InputContainer:
        """Open an HTTP URL, and fall back to raw JPEGs if it is malformed multipart MJPEG.

        FFmpeg's multipart demuxer needs an opening boundary and exactly the type image/jpeg. Its
        raw JPEG parser skips the part headers.
        """
        try:
            container = self._open_target(self.target, None, {})
        except av.error.InvalidDataError:
            container = self._open_target(self.target, "mjpeg", _RAW_JPEG_OPTIONS)
            is_file = (container.size or 0) > 0
            if is_file or not _has_frame_size(container):
                container.close()
                raise
            return container
        if container.format.name == "mpjpeg" and not _has_frame_size(container):
            container.close()
            return self._open_target(self.target, "mjpeg", _RAW_JPEG_OPTIONS)
        return container

    def _open_target(
        self, target: str, format: str | None, options: dict[str, str], **kwargs: Any
    ) -> InputContainer:
        # The read timeout is the longer one, since a playlist sends no data between segments.
        open_timeout, read_timeout = 2 * TIMEOUT, 3 * TIMEOUT
        return av.open(
            target,
            "r",
            format,
            options | self.options | {"max_pixels": str(MAX_PIXELS)},
            timeout=(open_timeout, read_timeout) if self.is_remote else None,
            **_METADATA_KWARGS | kwargs,
        )


def describe_ffmpeg_error(error: av.FFmpegError) -> str:
    """Return the cause of `error` without the URL, which `str(error)` includes."""
    return _ERROR_DESCRIPTIONS.get(type(error)) or str(error.strerror)


def list_video_streams(container: InputContainer) -> list[av.VideoStream]:
    """Return the video streams of `container` except cover art, which FFmpeg may list first."""
    cover_art = av.stream.Disposition.attached_pic
    return [stream for stream in container.streams.video if cover_art not in stream.disposition]


def _has_frame_size(container: InputContainer) -> bool:
    return any(stream.codec_context.width for stream in container.streams.video)


def make_file_address(path: Path) -> Address:
    """Return the address of the local file `path`, which may not open network resources."""
    return Address(str(path), str(path.absolute()), {"protocol_whitelist": "file,crypto"})


def make_url_address(url: str, name: str) -> Address:
    """Return the address of a network video, which may not open local files.

    Args:
        url: An RTSP or HTTP URL with a lower-case scheme, including any credentials.
        name: The redacted form of `url`, for messages.
    """
    timeout_microseconds = str(round(TIMEOUT * 1e6))
    options = {
        "timeout": timeout_microseconds,
        "tls_verify": "1",
        "rw_timeout": timeout_microseconds,  # the timeout that a playlist's segments inherit
    }
    if ca_file := ssl.get_default_verify_paths().cafile:
        options["ca_file"] = ca_file
    if url.startswith("rtsp"):
        options["protocol_whitelist"] = "rtsp,rtsps,rtp,udp,tcp,tls"
        # UDP loses packets whenever the host is under load.
        options |= {"rtsp_flags": "prefer_tcp", "allowed_media_types": "video"}
    else:
        options["protocol_whitelist"] = "http,https,httpproxy,tcp,tls,crypto"
        # An interrupted download resumes at the same byte offset.
        options |= {"reconnect": "1", "reconnect_delay_max": "8"}
    return Address(name, url, options, is_remote=True)


def make_webcam_address(index: int) -> Address:
    """Return the address of the webcam with the zero-based `index` on this platform."""
    name = f"webcam {index}"
    if sys.platform == "darwin":
        # Most cameras reject AVFoundation's default frame rate of 29.97.
        return Address(name, f"{index}:none", {"framerate": "30"}, "avfoundation")
    if sys.platform == "win32":
        # FFmpeg raises an error, instead of listing no devices, if either device type is missing.
        with convert_to_user_error(
            name, "found no webcam, or no microphone, and FFmpeg needs one of each"
        ):
            devices = av.enumerate_input_devices("dshow")
            cameras = [device for device in devices if "video" in device.media_types]
        if index >= len(cameras):
            raise UserError(f"{name}: found {len(cameras)} webcams, which are indexed from 0")
        return Address(name, f"video={cameras[index].name}", {}, "dshow")
    return Address(f"{name} (/dev/video{index})", f"/dev/video{index}", {}, "v4l2")
