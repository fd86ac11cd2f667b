"""A disk cache of a frozen backbone's features, which runs and seeds have in common."""

import hashlib
import logging
import os
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from vda.data.batches import copy_to_device
from vda.engine.device import Runtime
from vda.errors import UserError
from vda.files import compute_digest, get_cache_directory, write_atomically
from vda.segmentation.models.base import Features, Segmenter, convert_images

log = logging.getLogger(__name__)

CACHE_VERSION = 1
MAX_CACHE_BYTES = 10 * 2**30  # above this, opening a cache deletes the least recently used files


class FeatureCache:
    """An `Encoder` that runs the frozen backbone of `model` only on images that it has not seen.

    An entry's key is the image's pixels, the backbone's weights and the precision. Features are
    rounded to float16 whether or not they were cached, so results do not depend on the cache.

    Args:
        model: A model with a frozen backbone.
        runtime: The device and the precision of the backbone.
    """

    def __init__(self, model: Segmenter, runtime: Runtime) -> None:
        self.model = model
        self.runtime = runtime
        hasher = hashlib.sha256()
        for tensor in model.get_backbone().state_dict().values():
            hasher.update(tensor.cpu().contiguous().numpy().data)
        root = get_cache_directory() / f"features-{CACHE_VERSION}"
        self.directory = root / compute_digest(hasher.hexdigest(), runtime.dtype)
        self.is_writable = True
        _evict_old_files(root)

    def __call__(self, images: Tensor) -> Features:
        """Return the float32 features of (N, H, W, 3) uint8 `images`, which are on the CPU."""
        levels = zip(*map(self._load_or_encode, images), strict=True)
        return [
            copy_to_device(torch.stack(maps), self.runtime.device).float().permute(0, 3, 1, 2)
            for maps in levels
        ]

    def _load_or_encode(self, image: Tensor) -> list[Tensor]:
        """Return the float16 (h, w, C) feature maps of `image`, on the CPU."""
        digest = hashlib.sha256(image.contiguous().numpy().data).hexdigest()[:32]
        path = self.directory / f"{digest}-{image.shape[1]}.safetensors"
        with suppress(OSError, SafetensorError):  # a missing or corrupt entry is computed
            tensors = safetensors.torch.load_file(path)
            with suppress(OSError):
                os.utime(path)
            return [tensors[str(level)] for level in range(len(tensors))]
        with torch.no_grad(), self.runtime.autocast():
            features = self.model.encode(convert_images(image[None], self.runtime.device))
        maps = [level[0].permute(1, 2, 0).half().cpu().contiguous() for level in features]
        if self.is_writable:
            self._write_entry(path, maps)
        return maps

    def _write_entry(self, path: Path, maps: list[Tensor]) -> None:
        content = safetensors.torch.save({str(level): value for level, value in enumerate(maps)})
        try:
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(content)
        except UserError as error:
            self.is_writable = False
            log.warning("%s. Set XDG_CACHE_HOME to cache features, or training is slow.", error)


def _evict_old_files(root: Path) -> None:
    """Delete the least recently used entries below `root` beyond MAX_CACHE_BYTES."""
    with suppress(OSError):  # another process may be deleting them too
        statuses = {path: path.stat() for path in root.glob("*/*.safetensors")}
        total_bytes = 0
        for path in sorted(statuses, key=lambda path: -statuses[path].st_mtime_ns):
            total_bytes += statuses[path].st_size
            if total_bytes > MAX_CACHE_BYTES:
                path.unlink()
