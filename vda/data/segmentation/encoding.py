"""Decoding index, palette and colour masks to class labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vda.data.classes import deduplicate_classes, find_class_indices, map_class_names
from vda.data.image_headers import report_unreadable
from vda.data.images import decode_with_flags, read_image_size
from vda.data.masks import MAX_MASK_PIXELS, read_mask
from vda.data.segmentation.label_sets import Colour
from vda.errors import UserError
from vda.files import write_atomically

LabelMap = NDArray[np.uint8]  # (H, W) class indices, or IGNORE_INDEX

IGNORE_INDEX = 255
MAX_CLASS_COUNT = IGNORE_INDEX
# Up to this fraction of a colour mask may have unlisted colours, as at antialiased edges.
MAX_UNKNOWN_COLOUR_FRACTION = 0.02
_UNKNOWN = -1  # in a lookup table, a value that the encoding does not list


@dataclass(frozen=True)
class MaskEncoding:
    """The class that each value or colour of a mask stands for.

    Attributes:
        origin: The class file or label set that defines the encoding, for messages.
        names_by_value: For greyscale and palette masks. An unlisted IGNORE_INDEX is ignored.
        names_by_colour: For RGB masks, and for palette masks whose colours are all listed.
        is_synthia: Whether the values are in the red channel of a 16-bit image.
        default_classes: The classes to use unless others are requested, if not all.
    """

    origin: str
    names_by_value: Mapping[int, str] = field(default_factory=dict)
    names_by_colour: Mapping[Colour, str] = field(default_factory=dict)
    is_synthia: bool = False
    default_classes: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        """Every class name, in the order of definition."""
        return deduplicate_classes([*self.names_by_value.values(), *self.names_by_colour.values()])

    def read_labels(
        self, file: str, classes: Sequence[str], class_map: Mapping[str, str]
    ) -> LabelMap:
        """Return the mask `file` as indices into `classes`, after renaming by `class_map`.

        Pixels of other classes are IGNORE_INDEX.

        Raises:
            UserError: If the file is unreadable, or has values or colours that are not listed.
        """

        def find_labels(names: Mapping[Any, str]) -> list[int]:
            indices = find_class_indices(map_class_names([*names.values()], class_map), classes)
            return [IGNORE_INDEX if index < 0 else index for index in indices]

        values, palette = self._decode(file)
        if palette is not None and self._has_palette_colours(values, palette):
            colour_labels = self._look_up_colours(palette, find_labels(self.names_by_colour))
            return np.where(colour_labels < 0, IGNORE_INDEX, colour_labels).astype(np.uint8)[values]
        if values.ndim == 3:
            labels = self._look_up_colours(values, find_labels(self.names_by_colour))
            is_unknown = labels == _UNKNOWN
            if is_unknown.mean() <= MAX_UNKNOWN_COLOUR_FRACTION:
                return np.where(is_unknown, IGNORE_INDEX, labels).astype(np.uint8)
            is_grey = (values == values[..., :1]).all()
            if not (is_grey and self.names_by_value):
                colour = tuple(values[is_unknown][0].tolist())
                raise UserError(
                    f"{file}: {is_unknown.mean():.0%} of its pixels have a colour that "
                    f"{self.origin} does not list, such as {colour}. A colour mask needs a class "
                    "file with lines of R G B NAME."
                )
            values = values[..., 0]  # an index mask that was saved as RGB
        return self._look_up_values(file, values, find_labels(self.names_by_value))

    def _decode(self, file: str) -> tuple[NDArray[Any], NDArray[np.uint8] | None]:
        """Return the (H, W) values or (H, W, 3) RGB colours of `file`, and its (256, 3) palette."""
        if self.is_synthia:
            return read_mask(file, channels=3)[..., 2], None
        read_image_size(file, MAX_MASK_PIXELS)
        with report_unreadable(file, ValueError, SyntaxError), Image.open(file) as image:
            if image.format == "JPEG":
                raise ValueError("JPEG compression changes class values. Save masks as PNG")
            if image.mode in ("P", "1"):  # OpenCV would replace the indices
                indices = np.asarray(image) if image.mode == "P" else np.asarray(image) > 0
                return indices.astype(np.uint8), get_palette(image)
        values = decode_with_flags(file, cv2.IMREAD_UNCHANGED, MAX_MASK_PIXELS)
        if values.dtype.kind == "f" or values.min() < 0:
            raise UserError(f"{file}: expected non-negative integers, not {values.dtype} values")
        if values.ndim == 3:  # BGR or grey, with or without alpha
            values = values[..., 2::-1] if values.shape[2] > 2 else values[..., 0]
        return values, None

    def _has_palette_colours(self, values: NDArray[Any], palette: NDArray[np.uint8]) -> bool:
        """Return whether every palette entry that `values` use has a listed colour."""
        used_indices = np.flatnonzero(np.bincount(values.ravel())[:IGNORE_INDEX])
        colours = map(tuple, palette[used_indices].tolist())
        return bool(self.names_by_colour) and set(colours) <= self.names_by_colour.keys()

    def _look_up_colours(self, colours: NDArray[Any], labels: list[int]) -> NDArray[np.int16]:
        """Return the entry of `labels` for each of the (..., 3) `colours`, or _UNKNOWN."""
        keys = _pack_colours(np.array([*self.names_by_colour]).reshape(-1, 3))
        order = np.argsort(keys)
        sorted_keys = np.append(keys[order], np.iinfo(np.int64).max)
        sorted_labels = np.append(np.array(labels)[order], _UNKNOWN).astype(np.int16)
        pixel_keys = _pack_colours(colours)
        positions = np.searchsorted(sorted_keys, pixel_keys)
        return np.where(sorted_keys[positions] == pixel_keys, sorted_labels[positions], _UNKNOWN)

    def _look_up_values(self, file: str, values: NDArray[Any], labels: list[int]) -> LabelMap:
        # The last entry stands for all larger values.
        table = np.full(max([IGNORE_INDEX, *self.names_by_value]) + 2, _UNKNOWN, np.int16)
        table[IGNORE_INDEX] = IGNORE_INDEX
        table[[*self.names_by_value]] = labels
        result = table.take(values, mode="clip")
        if result.min() == _UNKNOWN:
            value = values[result == _UNKNOWN][0]
            raise UserError(f"{file}: has the value {value}, which {self.origin} does not list")
        return result.astype(np.uint8)


def get_palette(image: Image.Image) -> NDArray[np.uint8] | None:
    """Return the (256, 3) RGB palette of `image`, or None if it has none."""
    if image.mode != "P":
        return None
    entries = np.array(image.getpalette("RGB"), np.uint8).reshape(-1, 3)
    return np.pad(entries, ((0, 256 - len(entries)), (0, 0)))


def write_label_map(path: Path, labels: LabelMap) -> None:
    """Write `labels` atomically, as a greyscale PNG."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(cv2.imencode(".png", labels)[1].tobytes())


def _pack_colours(colours: NDArray[Any]) -> NDArray[np.int64]:
    """Return one integer for each of the (..., 3) `colours`, whose channels have up to 16 bits."""
    red, green, blue = np.moveaxis(colours, -1, 0).astype(np.int64)
    return red << 32 | green << 16 | blue
