"""The pseudo-labelled frames that a stream trains on."""

import numpy as np

from vda.detection.pseudo_labels.types import PseudoLabeledFrame

MAX_PIXELS = 100_000_000  # 400 MB, with foreground masks
MAX_FRAMES = 400
MAX_EMPTY_FRACTION = 0.2  # empirical; keeps a long idle period from evicting the objects


class ReplayBuffer:
    """A bounded list of `frames`. Eviction is random, so old frames disappear gradually."""

    def __init__(self) -> None:
        self.frames: list[PseudoLabeledFrame] = []
        self._rng = np.random.default_rng(0)

    def add(self, frames: list[PseudoLabeledFrame]) -> None:
        """Insert `frames`, except those without objects beyond `MAX_EMPTY_FRACTION`."""
        for frame in frames:
            max_empty_count = MAX_EMPTY_FRACTION * len(self.frames)
            if _is_empty(frame) and sum(map(_is_empty, self.frames)) >= max_empty_count:
                continue
            height, width = frame.image.shape[:2]
            if len(self.frames) < min(MAX_FRAMES, MAX_PIXELS // (height * width)):
                self.frames.append(frame)
            else:
                self.frames[self._rng.integers(len(self.frames))] = frame


def _is_empty(frame: PseudoLabeledFrame) -> bool:
    return not (frame.labels >= 0).any()
