"""Normalization and redaction of stream URLs."""

import pytest

from vda.data.frames.urls import parse_url


@pytest.mark.parametrize(
    ("text", "redacted", "unredacted"),
    [
        ("RTSP://a:p@:/#%@cam/1", "rtsp://***@cam/1", "rtsp://a:p%40%3A%2F%23%25@cam/1"),
        ("rtsp:/a:p%40@[::1]:554", "rtsp://***@[::1]:554", "rtsp://a:p%40@[::1]:554"),
        ("http://cam/clip@2x.mp4", "http://cam/clip@2x.mp4", None),
        ("http://cam/v?ch=1&api_key=x#y&n=2", "http://cam/v?***", None),
        ("rtsp://cam/user=a&password=x&ch=1", "rtsp://cam/user=***", None),
        ("http://cam/v?t=0123456789abcdef01234", "http://cam/v?***", None),
    ],
)
def test_parse_url_normalizes_and_redacts(text, redacted, unredacted):
    assert parse_url(text)[1:] == (redacted, unredacted or text)
