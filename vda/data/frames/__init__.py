"""Frame sources: video files, image directories, network streams and webcams."""

from vda.data.decoding.suffixes import is_video
from vda.data.frames.base import ALL_FRAMES, Frame, FrameSource, parse_frame_range
from vda.data.frames.files import extract_stills, read_frames, write_video
from vda.data.frames.opening import open_source, open_video

__all__ = [
    "ALL_FRAMES",
    "Frame",
    "FrameSource",
    "extract_stills",
    "is_video",
    "open_source",
    "open_video",
    "parse_frame_range",
    "read_frames",
    "write_video",
]
