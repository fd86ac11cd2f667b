"""A frame source for a multi-page TIFF file, as recorded by thermal cameras."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vda.core.subsampling import get_uniform_indices
from vda.data.decoding.rates import DEFAULT_FRAME_RATE
from vda.data.frames.image_sequence import ImageSequenceSource
from vda.data.image_decoding import decode_page
from vda.data.image_headers import ImageHeader, UnreadableImageError
from vda.data.images import ImageArray
from vda.data.tone_mapping import (
    SAMPLE_COUNT,
    ToneMapping,
    calibrate_sequence,
    convert_to_rgb8,
    get_encoding,
    map_pixels,
    take_sample,
)


class MultiPageTiffSource(ImageSequenceSource):
    """Reads the pages of `path`, whose `headers` by page index come from `read_page_headers`."""

    def __init__(self, path: Path, headers: dict[int, ImageHeader]) -> None:
        super().__init__(str(path), [str(path)] * len(headers), DEFAULT_FRAME_RATE)
        self._pages = list(headers.items())

    def _read_image(self, index: int) -> ImageArray:
        pixels = self._decode_page(index)
        if pixels.dtype != np.uint8:
            mapping = self._tone_mappings.get((pixels.dtype, pixels.ndim))
            pixels = map_pixels(pixels, get_encoding(pixels.dtype), mapping)
        return convert_to_rgb8(pixels)

    def _decode_page(self, index: int) -> NDArray[Any]:
        page_index, header = self._pages[index]
        return decode_page(self.name, header, page_index)

    @cached_property
    def _tone_mappings(self) -> dict[tuple[np.dtype[Any], int], ToneMapping | None]:
        """One calibration per combination of dtype and number of dimensions."""
        samples: dict[tuple[np.dtype[Any], int], list[Any]] = {}
        for index in get_uniform_indices(self.count, SAMPLE_COUNT).tolist():
            with suppress(UnreadableImageError):
                pixels = self._decode_page(index)
                samples.setdefault((pixels.dtype, pixels.ndim), []).append(take_sample(pixels))
        return {
            (dtype, ndim): calibrate_sequence(group, get_encoding(dtype))
            for (dtype, ndim), group in samples.items()
        }
