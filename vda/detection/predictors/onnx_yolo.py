"""Running the ONNX graphs that Ultralytics exports, without Ultralytics."""

import ast
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision.ops import batched_nms, box_convert

from vda.data.batches import SIZE_MULTIPLE, round_up_to_multiple
from vda.detection.detectors.outputs import OutputNames, assign_output_names
from vda.detection.predictor import Prediction
from vda.detection.predictors.letterbox import Letterbox
from vda.detection.predictors.onnx_base import OnnxPredictor
from vda.detection.predictors.onnx_session import OnnxSession
from vda.errors import UserError

INPUT_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
BOX_TASKS = "detect", "segment", "pose"  # the last two append channels, which are ignored
DETECTION_COLUMN_COUNT = 6  # x1, y1, x2, y2, score and label, from a graph that needs no NMS
DEFAULT_IMAGE_SIZE = 640, 640
SCORE_THRESHOLD = 0.01  # as for a .pt file
MAX_CANDIDATES = 30_000  # before NMS, as in Ultralytics
# Ultralytics' default (NMS threshold, detection limit), which changed after 8.4.190.
EARLIER_NMS_SETTINGS = 0.7, 300
NMS_SETTINGS = 0.5, 1000
NMS_SETTINGS_VERSION = 8, 4, 255  # the earliest release known to have `NMS_SETTINGS`


def has_yolo_interface(session: OnnxSession) -> bool:
    """Return whether the graph of `session` has the input and first output of a YOLO."""
    inputs = [(input.type in INPUT_DTYPES, len(input.shape)) for input in session.inputs]
    return inputs == [(True, 4)] and ("task" in session.metadata or _is_raw_output(session))


class YoloOnnxPredictor(OnnxPredictor):
    """A graph for which `has_yolo_interface` holds.

    Its first output is (N, 4 + classes, anchors), with boxes as centre and size. If it includes
    NMS or needs none, the output is instead (N, detections, `DETECTION_COLUMN_COUNT`).

    Args:
        session: The graph.
        class_names: Names that replace those in its metadata.
    """

    def __init__(self, session: OnnxSession, class_names: Sequence[str] = ()) -> None:
        self.session = session
        _check_supported(session)
        arguments = self._read_literal("args", dict[str, Any]) or {}
        fixed_batch_size, _, height, width = session.get_fixed_input_shape()
        batch_size = fixed_batch_size or session.preferred_batch_size
        if arguments.get("nms"):  # its loop over the images is unrolled
            batch_size = min(batch_size, self._read_literal("batch", int) or 1)
        output_names = self._read_output_names(class_names)
        super().__init__(session, output_names, batch_size, bool(fixed_batch_size))
        self.output_count = len(output_names)
        self.needs_nms = not (
            arguments.get("nms")
            or self._read_literal("end2end", bool)
            or session.outputs[0].shape[2] == DETECTION_COLUMN_COUNT
        )

        self.stride = 0  # a graph of dynamic size needs padding only to a multiple of this
        if not (height and width):
            self.stride = self._read_literal("stride", int) or SIZE_MULTIPLE
            size = self._read_literal("imgsz", tuple[int, int]) or DEFAULT_IMAGE_SIZE
            height, width = (round_up_to_multiple(side, self.stride) for side in size)
        self.max_size = width, height
        version = tuple(map(int, re.findall(r"\d+", session.metadata.get("version", ""))))
        is_earlier = version and version < NMS_SETTINGS_VERSION
        self.nms_threshold, self.max_detections = (
            EARLIER_NMS_SETTINGS if is_earlier else NMS_SETTINGS
        )

        # An end-to-end graph's TopK has a constant length, and fails on fewer anchors.
        self.min_anchor_count = 0
        if self.stride and not self.needs_nms and not arguments.get("nms"):
            blank_images = np.zeros((batch_size, height, width, 3), np.uint8)
            self.min_anchor_count = self._run_graph(blank_images).shape[1]

    def create_letterbox(self, width: int, height: int) -> Letterbox:
        letterbox = Letterbox.fit((width, height), self.max_size, self.stride)
        if _count_anchors(letterbox.canvas_size) < self.min_anchor_count:
            return Letterbox.fit((width, height), self.max_size)
        return letterbox

    def run_batch(self, images: NDArray[np.uint8]) -> list[Prediction]:
        decode = self._suppress_candidates if self.needs_nms else _select_detection_rows
        return [*map(decode, self._run_graph(images))]

    def _run_graph(self, images: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Return the graph's first output for (N, H, W, 3) `images`."""
        pixels = np.divide(images.transpose(0, 3, 1, 2), 255, dtype=np.float32, order="C")
        dtype = INPUT_DTYPES[self.session.inputs[0].type]
        outputs = self.session.run(pixels.astype(dtype, copy=False))[0]
        return outputs.astype(np.float32, copy=False)

    def _suppress_candidates(self, output: NDArray[np.float32]) -> Prediction:
        """Apply per-class NMS to each anchor's best class in a (channels, anchors) `output`."""
        channel_count = 4 + self.output_count
        has_extra_channels = self.session.metadata.get("task", "detect") != "detect"
        if len(output) < channel_count or (len(output) > channel_count and not has_extra_channels):
            raise UserError(
                f"{self.session.path}: outputs the shape {output.shape} per image, but a YOLO with "
                f"{self.output_count} classes has ({channel_count}, anchors)"
            )
        class_scores = output[4:channel_count]
        top_scores = class_scores.max(0)
        indices = np.flatnonzero(top_scores > SCORE_THRESHOLD)
        indices = indices[np.argsort(-top_scores[indices], kind="stable")[:MAX_CANDIDATES]]
        boxes = box_convert(torch.from_numpy(output[:4, indices].T), "cxcywh", "xyxy")
        labels, scores = class_scores[:, indices].argmax(0), top_scores[indices]
        # torchvision separates the classes by offsets, which suffice only for positive coordinates.
        positive_boxes = boxes - boxes.numpy().min(initial=0)
        kept_indices = batched_nms(
            positive_boxes, torch.from_numpy(scores), torch.from_numpy(labels), self.nms_threshold
        )
        candidates = Prediction(boxes.numpy(), labels, scores)
        return candidates.select(kept_indices[: self.max_detections].numpy())

    def _read_output_names(self, class_names: Sequence[str]) -> OutputNames:
        path, names_by_id = self.session.path, self._read_literal("names", dict[int, str | int])
        if not names_by_id and not class_names:
            raise UserError(f"{path}: has no metadata 'names'. Give --class-names.")
        stored_names = [str(name) for _, name in sorted((names_by_id or {}).items())]
        names = class_names or stored_names
        return assign_output_names(names, len(stored_names or names), path)

    def _read_literal(self, key: str, expected_type: Any) -> Any:
        """Return the metadata `key`, which Ultralytics stores as a Python literal, or None."""
        return self.session.read_metadata(key, expected_type, ast.literal_eval)


def _is_raw_output(session: OnnxSession) -> bool:
    """Return whether the first output may be (N, channels, anchors), with fewer channels."""
    shape = session.outputs[0].shape
    if len(shape) != 3:
        return False
    return not all(isinstance(side, int) for side in shape[1:]) or shape[1] < shape[2]


def _check_supported(session: OnnxSession) -> None:
    """Raise a UserError unless `session` is a YOLO that detects upright boxes in RGB images."""
    metadata, path = session.metadata, session.path
    if (task := metadata.get("task", "detect")) not in BOX_TASKS:
        raise UserError(f"{path}: has the task {task!r}, but vda runs {', '.join(BOX_TASKS)}")
    # Early releases record no head, but name the architecture first in the description.
    architecture = metadata.get("head") or metadata.get("description", "").partition(" model")[0]
    if "rtdetr" in architecture.lower().replace("-", ""):
        raise UserError(f"{path}: is Ultralytics' RT-DETR, but vda runs only its YOLO exports")
    if len(session.outputs[0].shape) != 3:
        raise UserError(f"{path}: expected 3 output axes, not {session.outputs[0].shape}")
    if (channel_count := session.get_fixed_input_shape()[1]) not in (3, None):
        raise UserError(f"{path}: takes images of {channel_count} channels, not RGB")


def _count_anchors(size: tuple[int, int]) -> int:
    """Return the number of cells at the strides 8, 16 and 32, for a (width, height) `size`."""
    return sum(size[0] * size[1] // stride**2 for stride in (8, 16, 32))


def _select_detection_rows(output: NDArray[np.float32]) -> Prediction:
    """Return the rows of a (detections, columns) `output` that pass `SCORE_THRESHOLD`."""
    rows = output[output[:, 4] > SCORE_THRESHOLD]
    rows = rows[np.argsort(-rows[:, 4], kind="stable")]
    return Prediction(rows[:, :4], rows[:, 5].astype(np.int64), rows[:, 4])
