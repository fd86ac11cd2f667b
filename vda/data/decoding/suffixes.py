"""Recognition of video files by their suffix."""

from pathlib import Path

VIDEO_SUFFIXES = {
    *(".3gp", ".avi", ".flv", ".m2ts", ".m2v", ".m4v", ".mjpeg", ".mjpg", ".mkv", ".mov"),
    *(".mp4", ".mpeg", ".mpg", ".mts", ".ts", ".webm", ".wmv"),
}


def is_video(path: Path) -> bool:
    """Return whether `path` has a video suffix and is not a directory. The file is not opened."""
    return path.suffix.lower() in VIDEO_SUFFIXES and not path.is_dir()
