"""The interface of a segmentation model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vda.data.batches import copy_to_device
from vda.data.images import ImageArray, check_image_array
from vda.data.resize import Resize
from vda.data.segmentation.encoding import LabelMap
from vda.detection.detectors.saved import ModelMetadata, Preprocessing, write_model
from vda.engine.device import Precision, Runtime
from vda.segmentation.models.upsampling import convert_to_labels

FRAMEWORK = "segmentation"  # in model.json
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
DEFAULT_RESIZE = Resize(min_size=512, max_size=2048, rule="detectron2")

Features = Sequence[Tensor]  # a backbone's (N, C, H, W) maps, finest first
# Maps (N, H, W, 3) uint8 images on the CPU to the features of a model's frozen backbone.
Encoder = Callable[[Tensor], Features]


class Segmenter(nn.Module, ABC):
    """A model that assigns one of `classes` to every pixel.

    Attributes:
        kind: The subclass's name in model.json.
        classes: The class names, in the order of the logits.
        preprocessing: The resize rule and the normalization.
        size_multiple: The network's input sides are multiples of this.
        image_size: The (width, height) of the images that the model was trained for, if known.
        precision: The precision of `predict`.
    """

    kind: ClassVar[str]

    def __init__(
        self, classes: Sequence[str], preprocessing: Preprocessing, size_multiple: int
    ) -> None:
        super().__init__()
        self.classes = tuple(classes)
        self.preprocessing = preprocessing
        self.size_multiple = size_multiple
        self.image_size: tuple[int, int] | None = None
        self.precision: Precision = "auto"
        for name, values in ("mean", preprocessing.mean), ("std", preprocessing.std):
            self.register_buffer(name, torch.tensor(values)[:, None, None], persistent=False)

    @abstractmethod
    def forward(self, pixels: Tensor, features: Features | None = None) -> Tensor:
        """Return (N, classes, h, w) logits, whose grid spans the whole input.

        Args:
            pixels: (N, 3, H, W) RGB values from 0 to 1.
            features: The result of `encode`, if it has been computed already.
        """

    @abstractmethod
    def get_backbone(self) -> nn.Module:
        """Return the pretrained part of the network."""

    @abstractmethod
    def list_heads(self) -> list[nn.Module]:
        """Return the modules that hold all other parameters."""

    @abstractmethod
    def describe_architecture(self) -> dict[str, Any]:
        """Return the JSON from which `restore` builds the network."""

    @abstractmethod
    def set_classes(self, classes: Sequence[str]) -> None:
        """Predict `classes`. Those that the model has already keep their weights."""

    @property
    def has_frozen_backbone(self) -> bool:
        """Whether `encode` exists and training does not change its result."""
        return False

    def encode(self, pixels: Tensor) -> Features:
        """Return the backbone's features of `pixels`, which are as in `forward`."""
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return self.get_buffer("mean").device

    def normalize(self, pixels: Tensor) -> Tensor:
        """Return (N, 3, H, W) `pixels`, from 0 to 1, standardized for the backbone."""
        return (pixels - self.get_buffer("mean")) / self.get_buffer("std")

    def set_image_size(self, min_size: int | None, max_size: int | None) -> None:
        """Set the short side and the maximum long side of resized images. None keeps a value."""
        old = self.preprocessing.resize
        sizes = {"min_size": min_size or old.min_size, "max_size": max_size or old.max_size}
        resize = old.model_copy(update=sizes)
        self.preprocessing = self.preprocessing.model_copy(update={"resize": resize})

    def round_side(self, side: float) -> int:
        """Return the positive multiple of `size_multiple` that is nearest to `side`."""
        return max(1, round(side / self.size_multiple)) * self.size_multiple

    def compute_input_size(self, width: int, height: int, zoom: float = 1) -> tuple[int, int]:
        """Return the network's input (width, height) for an image of `width` and `height`."""
        width, height = self.preprocessing.resize.compute_output_size(width, height)
        return self.round_side(width * zoom), self.round_side(height * zoom)

    @torch.no_grad()
    def predict_logits(
        self, image: ImageArray, zoom: float = 1, encoder: Encoder | None = None
    ) -> Tensor:
        """Return the float32 (classes, h, w) logits of the (H, W, 3) RGB `image`.

        The image is enlarged by `zoom`. An `encoder` replaces the frozen backbone.
        """
        check_image_array(image)
        images = resize_image(image, *self.compute_input_size(image.shape[1], len(image), zoom))[
            None
        ]
        features = encoder(images) if encoder else None
        with Runtime.choose(str(self.device), self.precision).autocast():
            return self(convert_images(images, self.device), features)[0].float()

    def predict(self, image: ImageArray, encoder: Encoder | None = None) -> LabelMap:
        """Return the (H, W) uint8 index into `classes` of each pixel of the RGB `image`."""
        logits = self.predict_logits(image, encoder=encoder)
        return convert_to_labels(logits, image.shape[1], len(image))

    def save(self, directory: str | Path, replace: bool = False) -> None:
        """Write model.json and model.safetensors to `directory`, as `write_model` does."""
        metadata = ModelMetadata(
            framework=FRAMEWORK,
            architecture={
                "kind": self.kind,
                "image_size": self.image_size and list(self.image_size),
                **self.describe_architecture(),
            },
            classes=self.classes,
            unnamed_outputs=(),
            preprocessing=self.preprocessing,
        )
        write_model(Path(directory).expanduser(), metadata, self.state_dict(), replace)


def resize_image(image: ImageArray, width: int, height: int) -> Tensor:
    """Return the (H, W, 3) `image` as a uint8 tensor (`height`, `width`, 3), with antialiasing."""
    pixels = torch.from_numpy(image.copy())[None].permute(0, 3, 1, 2)
    pixels = F.interpolate(pixels, (height, width), mode="bilinear", antialias=True)
    return pixels[0].permute(1, 2, 0).contiguous()


def convert_images(images: Tensor, device: torch.device) -> Tensor:
    """Return (N, H, W, 3) uint8 `images` as channels-last (N, 3, H, W) values from 0 to 1."""
    return (copy_to_device(images, device) / 255).permute(0, 3, 1, 2)


def resize_maps(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Return (N, C, H, W) `maps` bilinearly resized to `size`, a height and a width."""
    if tuple(maps.shape[2:]) == tuple(size):
        return maps
    return F.interpolate(maps, tuple(size), mode="bilinear")


def copy_class_rows(source: Tensor, destination: Tensor, source_indices: Sequence[int]) -> None:
    """Set row i of `destination` to row `source_indices[i]` of `source`, unless that is -1."""
    with torch.no_grad():
        for index, source_index in enumerate(source_indices):
            if source_index >= 0:
                destination[index] = source[source_index]
