"""HTTPS playlists (HLS) whose segments are verified with the same CA bundle as the playlist.

FFmpeg does not pass `ca_file` on to segment requests, and the default bundle of PyAV's Linux wheel
does not exist on Debian or Ubuntu.
"""

import sys
from collections.abc import Callable, Generator
from contextlib import suppress
from http.client import HTTPException
from urllib.request import build_opener

import av
from av.container import InputContainer

ContainerOpener = Callable[..., InputContainer]

# Before FFmpeg 9 (libavformat 63), opening a URL at an `offset` fails with an I/O error.
CAN_OPEN_BYTE_RANGE = av.library_versions["libavformat"][0] >= 63
MIN_PROBE_SIZE = "32"  # bytes, FFmpeg's minimum; its default would read 5 MB past a range


def is_https_playlist(url: str) -> bool:
    """Return whether `url` needs `open_playlist`. Outside Linux, the system's CA store works."""
    return sys.platform == "linux" and url.startswith("https:") and ".m3u8" in url.lower()


def open_playlist(open_url: ContainerOpener, url: str, timeout: float) -> InputContainer:
    """Open an HLS playlist so that all its requests go through `open_url`.

    Args:
        open_url: A wrapper of `av.open` that takes a URL, a format and options, and adds the
            options that every request needs.
        url: The URL of the playlist.
        timeout: The timeout for resolving redirects, in seconds.
    """
    open_url(url, "data", {}).close()  # unlike `_RemoteFile`, this reports the cause of a failure
    # Segment URLs are relative to the redirect target. urllib would parse credentials as the host.
    if "@" not in url:
        opener = build_opener()  # `urlopen` caches the CA bundle of its first call
        with (
            suppress(OSError, ValueError, HTTPException),
            opener.open(url, timeout=timeout) as response,
        ):
            url = response.url
    return open_url(
        url,
        "hls",
        {"http_persistent": "0", "http_multiple": "0"},  # both are incompatible with `io_open`
        io_open=lambda resource_url, flags, options: _RemoteFile(open_url, resource_url, options),
    )


class _RemoteFile:
    """A file object for a playlist, key or segment. FFmpeg still downloads and decrypts it."""

    def __init__(self, open_url: ContainerOpener, url: str, options: dict[str, str]) -> None:
        if not CAN_OPEN_BYTE_RANGE and "end_offset" in options:
            # Seek instead. The HLS demuxer stops reading at the end of the range by itself.
            options = {"skip_initial_bytes": options["offset"], "probesize": MIN_PROBE_SIZE}

        def download_chunks() -> Generator[bytes, None, None]:
            # PyAV would print an exception raised here with the password, so a failure is EOF.
            with suppress(av.FFmpegError), open_url(url, "data", options) as container:
                yield from map(bytes, container.demux())

        self._chunks = download_chunks()
        self._buffer = b""

    def read(self, size: int) -> bytes:
        chunk = self._buffer or next(self._chunks, b"")
        self._buffer = chunk[size:]
        return chunk[:size]

    def close(self) -> None:
        self._chunks.close()
