"""Conversion between the JSON settings of a transformers image processor and `Preprocessing`."""

from typing import Any

import numpy as np
from PIL import Image

from vda.data.resize import Resize, Rule
from vda.detection.detectors.saved import Preprocessing
from vda.detection.detectors.transformers.input_sizes import SizeConstraint
from vda.errors import UserError

# For each resize rule, the keys of a processor's `size` that hold `min_size` and `max_size`.
_SIZE_KEYS: dict[Rule, tuple[str, str]] = {
    "transformers": ("shortest_edge", "longest_edge"),
    "yolos": ("shortest_edge", "longest_edge"),
    "stretch": ("height", "width"),
    "fit": ("max_height", "max_width"),
}
UNLIMITED_SIZE = 100_000  # in pixels, for a limit that `size` omits


class AliasedResize(Resize, frozen=True):
    """Resizes floats without a low-pass filter, as RF-DETR's image processor does."""

    @property
    def antialiased(self) -> bool:
        return False

    def __eq__(self, other: object) -> bool:
        """Compare the fields only, because model.json stores this as a plain `Resize`."""
        return isinstance(other, Resize) and dict(self) == dict(other)


def parse_preprocessing(settings: dict[str, Any], source: object) -> Preprocessing:
    """Convert processor `settings` to a `Preprocessing`. An error message names `source`."""
    size = {key: value for key, value in settings["size"].items() if value}
    rule = next((rule for rule, keys in _SIZE_KEYS.items() if keys[0] in size), None)
    if rule is None or settings["resample"] != Image.Resampling.BILINEAR:
        raise UserError(
            f"{source}: vda cannot resize as its image processor does, with size {size} and "
            f"resample {settings['resample']}. It supports resample 2 (bilinear), and a size with "
            "shortest_edge, height or max_height."
        )
    if rule == "transformers" and settings["image_processor_type"].startswith("Yolos"):
        rule = "yolos"
    min_size, max_size = (size.get(key, UNLIMITED_SIZE) for key in _SIZE_KEYS[rule])
    resize = _get_resize_class(settings)(
        min_size=min_size if settings["do_resize"] else 0, max_size=max_size, rule=rule
    )

    mean, std = [0] * 3, [1] * 3
    if settings["do_normalize"]:  # transformers also accepts one value for all channels
        mean = np.broadcast_to(settings["image_mean"], 3).tolist()
        std = np.broadcast_to(settings["image_std"], 3).tolist()
    # The processor's statistics are for values in [0, max_value], and vda's for values in [0, 1].
    max_value = 255 * (settings["rescale_factor"] if settings["do_rescale"] else 1)
    return Preprocessing.model_validate(
        {
            "resize": resize,
            "mean": [value / max_value for value in mean],
            "std": [value / max_value for value in std],
        }
    )


def constrain_preprocessing(
    preprocessing: Preprocessing, settings: dict[str, Any], constraint: SizeConstraint | None
) -> Preprocessing:
    """Return `preprocessing` with the filter of processor `settings`, and a valid fixed size."""
    resize = _get_resize_class(settings)(**dict(preprocessing.resize))
    if constraint and resize.rule == "stretch" and resize.min_size:
        width, height = constraint.round_to_nearest(resize.max_size, resize.min_size)
        resize = resize.model_copy(update={"min_size": height, "max_size": width})
    return preprocessing.model_copy(update={"resize": resize})


def update_processor_settings(
    settings: dict[str, Any], preprocessing: Preprocessing
) -> dict[str, Any]:
    """Return processor `settings` with the image size and statistics of `preprocessing`."""
    original, resize = parse_preprocessing(settings, "the model"), preprocessing.resize
    if (original.mean, original.std) != (preprocessing.mean, preprocessing.std):
        settings = settings | {
            "image_mean": list(preprocessing.mean),
            "image_std": list(preprocessing.std),
            "do_normalize": True,
            "do_rescale": True,
            "rescale_factor": 1 / 255,
        }
    if resize == original.resize:
        return settings
    sides = resize.min_size, resize.max_size
    size = dict(zip(_SIZE_KEYS[resize.rule], sides, strict=True))
    updated_settings = settings | {"size": size, "do_resize": True}
    if get_padded_size(settings):
        height, width = sides if resize.rule in ("stretch", "fit") else [resize.max_size] * 2
        updated_settings["pad_size"] = {"height": height, "width": width}
    return updated_settings


def get_padded_size(settings: dict[str, Any]) -> tuple[int, int] | None:
    """Return the (width, height) to which processor `settings` pad every image, or None."""
    pad_size = settings.get("do_pad") and settings.get("pad_size")
    return (pad_size["width"], pad_size["height"]) if pad_size else None


def _get_resize_class(settings: dict[str, Any]) -> type[Resize]:
    return AliasedResize if settings["image_processor_type"].startswith("RfDetr") else Resize
