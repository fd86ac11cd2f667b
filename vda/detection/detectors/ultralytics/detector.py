"""The `Detector` for Ultralytics' YOLOv8, YOLO11 and YOLO26."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from vda.data.batches import SIZE_MULTIPLE, Detections, ImageBatch, Targets
from vda.detection.detectors.base import MAX_BATCH_PIXELS, Detector, Features
from vda.detection.detectors.freezing import freeze_early_stages
from vda.detection.detectors.outputs import PRIOR_LOGIT, ClassLayer, OutputNames
from vda.detection.detectors.saved import Preprocessing
from vda.detection.detectors.ultralytics import loss
from vda.detection.detectors.ultralytics.architecture import Architecture, list_classifiers
from vda.detection.detectors.ultralytics.export import write_checkpoint
from vda.detection.detectors.ultralytics.letterbox import (
    IDENTITY_NORMALIZATION,
    apply_letterbox,
    build_planar_letterbox,
    compute_offsets,
)
from vda.detection.detectors.ultralytics.network import YoloNetwork
from vda.detection.detectors.ultralytics.postprocess import (
    select_candidates,
    select_detections,
    suppress_candidates,
)
from vda.detection.ops.boxes import select_top_vectors
from vda.detection.predictor import Prediction
from vda.engine.acceleration.cuda_graphs import get_device_constant, run_with_cuda_graph
from vda.engine.acceleration.onnx_runtime import is_eager_cpu_inference, run_with_onnx_runtime

log = logging.getLogger(__name__)


def _create_anchors(
    shapes: Sequence[torch.Size], strides: Sequence[int], device: torch.device
) -> loss.Anchors:
    """Return the anchors of feature maps with the (height, width) `shapes`."""
    cells = []
    for shape, stride in zip(shapes, strides, strict=True):
        rows, columns = (torch.arange(side, device=device) for side in shape)
        y, x = torch.meshgrid((rows + 0.5) * stride, (columns + 0.5) * stride, indexing="ij")
        cells.append(torch.stack([x, y, torch.full_like(x, stride)], 2).flatten(0, 1))
    return loss.Anchors(*torch.cat(cells).split([2, 1], 1))


_get_cached_anchors = lru_cache(maxsize=32)(_create_anchors)


@dataclass
class _YoloFeatures(Features):
    """Feature maps of letterboxed images, with the head's outputs computed on first use."""

    offsets: Tensor  # (N, 2) of the images in their letterboxes
    network: YoloNetwork

    @cached_property
    def anchors(self) -> loss.Anchors:
        shapes = [level.shape[2:] for level in self.maps]
        return _create_anchors(shapes, self.strides, self.maps[0].device)

    @cached_property
    def class_outputs(self) -> list[Tensor]:
        return run_with_cuda_graph(self.network, self.network.run_class_towers, *self.maps)

    @cached_property
    def box_outputs(self) -> Tensor:
        return run_with_cuda_graph(self.network, self.network.run_box_towers, *self.maps)[0]


class YoloDetector(Detector):
    """A YOLO. Detections come from the one-to-many branch and NMS, as in Ultralytics by default.

    Args:
        model: Ultralytics' `DetectionModel`, which is modified.
        architecture: Its description.
        output_names: The class name of each of its class outputs.
        preprocessing: The resizing and normalization of its input.
    """

    framework = "ultralytics"
    # On a CPU a batch's images run separately, so a larger one only spreads the fixed costs.
    max_batch_pixels = MAX_BATCH_PIXELS | {"cpu": 2_500_000}
    background = None
    model: YoloNetwork

    def __init__(
        self,
        model: Any,
        architecture: Architecture,
        output_names: OutputNames,
        preprocessing: Preprocessing,
    ) -> None:
        super().__init__(YoloNetwork(model), output_names, preprocessing)
        self.architecture = architecture
        self.size_multiple = max(SIZE_MULTIPLE, *self.model.strides)
        self.feature_channels = self.model.channels
        self.box_feature_size = architecture.class_tower_width

    def encode(self, images: ImageBatch) -> Features:
        offsets = compute_offsets(images.sizes, self.size_multiple)
        pixels = self._normalize_letterbox(apply_letterbox(images, offsets))
        feature_maps = run_with_cuda_graph(self.model, self.model.forward, pixels)
        return _YoloFeatures(feature_maps, self.model.strides, images.sizes, offsets, self.model)

    def losses(self, features: Features, targets: Targets) -> dict[str, Tensor]:
        features, network = cast(_YoloFeatures, features), self.model
        targets = targets._replace(boxes=targets.boxes + features.offsets.repeat(1, 2)[:, None])

        def compute_losses(
            logits: Tensor, box_outputs: Tensor, assignment: dict[str, int]
        ) -> dict[str, Tensor]:
            outputs = self.outputs.select_class_outputs(logits), box_outputs
            gains = self.architecture.loss_gains
            with torch.autocast(logits.device.type, enabled=False):
                return loss.compute_branch_losses(
                    network, outputs, features.anchors, targets, gains, assignment
                )

        _, logits = features.class_outputs
        losses = compute_losses(logits, features.box_outputs, loss.ONE_TO_MANY_ASSIGNMENT)
        if not network.has_one_to_one_branch:
            return losses
        logits, boxes = run_with_cuda_graph(network, network.run_one_to_one_branch, *features.maps)
        one_to_one_losses = compute_losses(logits, boxes, loss.ONE_TO_ONE_ASSIGNMENT)
        return {
            name: value.lerp(one_to_one_losses[name], loss.ONE_TO_ONE_FRACTION)
            for name, value in losses.items()
        }

    @torch.no_grad()
    def detect(self, features: Features) -> Detections:
        features = cast(_YoloFeatures, features)
        logits = self.outputs.select_class_outputs(features.class_outputs[1])
        boxes = features.anchors.decode_boxes(self.model.decode_distances(features.box_outputs))
        return select_detections(boxes, logits, features.offsets, features.sizes)

    def predict_resized(
        self, images: Sequence[Tensor], original_sizes: list[tuple[int, int]]
    ) -> list[Prediction]:
        if self.preprocessing.tiled or not is_eager_cpu_inference(images[0]):
            return super().predict_resized(images, original_sizes)
        # "auto" means float32 on any CPU, since ONNX Runtime has no bfloat16 convolutions.
        is_reduced = torch.is_autocast_enabled("cpu") and self.precision != "auto"
        with torch.autocast("cpu", torch.get_autocast_dtype("cpu"), enabled=is_reduced):
            return self._predict_with_sparse_boxes(images, original_sizes)

    def _predict_with_sparse_boxes(
        self, images: Sequence[Tensor], original_sizes: list[tuple[int, int]]
    ) -> list[Prediction]:
        """Compute `predict_resized`, with the box towers run only at anchors that have an object.

        Images are processed separately, so no bit of a result depends on the rest of the batch.
        """
        network = self.model
        sizes = torch.tensor([image.shape[:0:-1] for image in images], dtype=torch.float32)
        offsets = compute_offsets(sizes, self.size_multiple)
        pixels = build_planar_letterbox(images, offsets, self.size_multiple)
        logits, *maps = run_with_onnx_runtime(
            network, network.compute_logits_and_maps, self._normalize_letterbox(pixels)
        )
        logits = self.outputs.select_class_outputs(logits)
        shapes = tuple(level.shape[2:] for level in maps)
        anchors = _get_cached_anchors(shapes, tuple(network.strides), pixels.device)
        scales = (torch.tensor(original_sizes) / sizes).repeat(1, 2).numpy()
        predictions = []
        for index, box_offsets in enumerate(offsets.repeat(1, 2)):
            anchor_indices, labels, scores = select_candidates(logits[index])
            outputs = network.run_box_towers_at([level[index] for level in maps], anchor_indices)
            distances = network.decode_distances(outputs)
            boxes = anchors.select(anchor_indices).decode_boxes(distances) - box_offsets
            prediction = suppress_candidates(boxes, labels, scores, sizes[index])
            predictions.append(prediction._replace(boxes=prediction.boxes * scales[index]))
        return predictions

    def object_features(self, features: Features, count: int) -> Tensor:
        vectors, logits = cast(_YoloFeatures, features).class_outputs
        top_logits = self.outputs.select_class_outputs(logits.detach()).amax(2)
        return select_top_vectors(vectors, top_logits, count)

    def get_class_layers(self) -> Iterator[ClassLayer]:
        for classifier in list_classifiers(self.model.head):
            yield ClassLayer(classifier, init_bias=PRIOR_LOGIT)

    def freeze_stages(self, count: int) -> None:
        freeze_early_stages(self.model, count)

    def get_architecture(self) -> dict[str, Any]:
        return self.architecture.model_dump(mode="json")

    def export(self, directory: Path, final_directory: Path) -> None:
        names, path = self.outputs.names, directory / "model.pt"
        write_checkpoint(self.model, self.architecture, names, self.preprocessing, path)
        if self.score_threshold is not None:
            log.warning(
                "An Ultralytics checkpoint cannot store the recommended score threshold. Pass "
                "conf=%.2f when you predict with it.",
                self.score_threshold,
            )

    def _normalize_letterbox(self, pixels: Tensor) -> Tensor:
        """Return the letterboxed (N, 3, H, W) `pixels` as the network's input.

        The padding is normalized too, since an exported model cannot tell it from the image.
        """
        statistics = self.preprocessing.mean, self.preprocessing.std
        if statistics == IDENTITY_NORMALIZATION:
            return pixels
        mean, std = get_device_constant(statistics, pixels)[..., None, None]
        return (pixels - mean).div_(std)
