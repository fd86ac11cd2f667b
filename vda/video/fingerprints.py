"""Fingerprint a camera run's input, so that `--resume` does not continue on another video."""

import hashlib
import math
import os
from pathlib import Path

import numpy as np

from vda.data.frames import FrameSource
from vda.data.frames.image_sequence import ImageSequenceSource
from vda.errors import convert_to_user_error
from vda.fingerprints import compute_content_digest

# A video of up to 256 MiB is hashed whole, and a longer one in this many evenly spaced blocks.
BLOCK_BYTES, MAX_BLOCKS = 2**20, 256


def compute_source_fingerprint(source: FrameSource, earlier_fingerprint: str = "") -> str:
    """Return `LENGTH:DIGEST` of a video file's bytes or of an image sequence; "" for others.

    With `earlier_fingerprint`, only that length is hashed, so a recording that has grown matches.
    """
    limit = int(earlier_fingerprint.partition(":")[0]) if earlier_fingerprint else None
    if isinstance(source, ImageSequenceSource):
        files = [file for file in source.files if os.access(file, os.R_OK)][:limit]
        return f"{len(files)}:{compute_content_digest(files)}"
    if source.live or not os.path.isfile(source.name):  # noqa: PTH113 (a URL may be too long)
        return ""
    digest = hashlib.sha256()
    with convert_to_user_error(source.name, "cannot read"), Path(source.name).open("rb") as file:
        length = os.fstat(file.fileno()).st_size
        length = length if limit is None else min(length, limit)
        block_count = min(MAX_BLOCKS, math.ceil(length / BLOCK_BYTES))
        for offset in np.linspace(0, max(0, length - BLOCK_BYTES), block_count, dtype=int).tolist():
            file.seek(offset)
            digest.update(file.read(min(length, BLOCK_BYTES)))
    return f"{length}:{digest.hexdigest()[:16]}"
