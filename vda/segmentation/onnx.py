"""Running a segmentation model's ONNX export."""

import json
from pathlib import Path

import numpy as np

from vda.data.images import ImageArray, check_image_array
from vda.data.segmentation.encoding import LabelMap
from vda.detection.predictors.onnx_session import OnnxSession
from vda.errors import UserError

INPUT_NAME, OUTPUT_NAME = "image", "mask"


class OnnxSegmenter:
    """A graph from `export_segmenter`. The arguments are those of `OnnxSession`."""

    def __init__(self, path: Path, device: str = "auto", content: bytes | None = None) -> None:
        self.session = OnnxSession(path, device, content)
        classes = self.session.read_metadata("classes", tuple[str, ...], json.loads)
        if not classes or [output.name for output in self.session.outputs] != [OUTPUT_NAME]:
            raise UserError(f"{path}: not a segmentation model from vda export")
        self.classes = classes

    def predict(self, image: ImageArray) -> LabelMap:
        """Return the (H, W) uint8 index into `classes` of each pixel of the RGB `image`."""
        check_image_array(image)
        *batch_sizes, height, width, _ = self.session.get_fixed_input_shape()
        if width and image.shape[:2] != (height, width):
            raise UserError(
                f"{self.session.path}: takes only {width}x{height} images, not "
                f"{image.shape[1]}x{len(image)}. Export it without --size."
            )
        images = np.broadcast_to(image, (*(size or 1 for size in batch_sizes), *image.shape))
        [masks] = self.session.run(np.ascontiguousarray(images))
        return masks[0] if batch_sizes else masks
