"""The wrapper of a DETR-like transformers model, in which each query predicts a class and a box."""

import copy
import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torchvision.ops import box_convert

from vda.data.batches import PADDING_LABEL, Detections, ImageBatch, Targets, make_padding_mask
from vda.detection.detectors.base import Candidates, Detector, Features
from vda.detection.detectors.freezing import freeze_early_stages
from vda.detection.detectors.outputs import (
    PRIOR_LOGIT,
    ClassLayer,
    OutputNames,
    format_output_names,
)
from vda.detection.detectors.saved import Preprocessing
from vda.detection.detectors.transformers.families import ModelFamily
from vda.detection.detectors.transformers.layer_outputs import stack_training_outputs
from vda.detection.detectors.transformers.operators import CpuGridSample, MatrixBicubicResize
from vda.detection.detectors.transformers.processor import (
    constrain_preprocessing,
    get_padded_size,
    parse_preprocessing,
    update_processor_settings,
)
from vda.detection.ops.boxes import batched_gather, select_top_vectors, select_topk
from vda.engine.acceleration.cuda_graphs import run_with_cuda_graph
from vda.engine.acceleration.layers import Float32Linear, accelerate_model, freeze_norms
from vda.errors import convert_to_user_error
from vda.files import write_json

SCORE_THRESHOLD = 0.01  # empirical
DUMMY_INPUT_SIDE = 256  # gives RT-DETR enough cells to select its queries from

# Regular expressions for module names.
_INPUT_PROJECTION_PATTERN = (
    r"^model\.(input_projection|(encoder_)?input_proj\.\d+)$"
    r"|^model\.conv_encoder\.(encoder_input|fusion)_proj\.\d+$"
    r"|^model\.backbone\.projector\.(layer_norm|scale_layers\.\d+)$"
    r"|^vit\..*patch_embeddings\.projection$"
)
_CLASSIFIER_PATTERN = r"class_embed(\.\d+)?$|enc_score_head$|class_labels_classifier(\.layers\.2)?$"
_HEAD_PATTERN = r"class_embed|score_head|classifier|bbox_"
_CNN_BACKBONE_PATTERN = (
    r"^model\.(backbone(\.conv_encoder)?\.model|conv_encoder\.(model|spatial_tuning_adapter))$"
)
_VIT_BACKBONE_PATTERN = r"^model\.(backbone|conv_encoder)\.backbone$"

# The feature maps of this thread's current forward pass. Other threads may run the same modules.
_recorded_maps: ContextVar[list[Tensor] | None] = ContextVar("recorded_maps", default=None)


def _record_feature_map(_module: nn.Module, _inputs: object, output: Tensor) -> None:
    if (feature_maps := _recorded_maps.get()) is not None:
        feature_maps.append(output)


@dataclass
class _QueryFeatures(Features):
    """The outputs of Q queries in each of the L layers that have a loss, the final layer last."""

    logits: Tensor  # (L, N, Q, outputs)
    boxes: Tensor  # (L, N, Q, 4) normalized x1 y1 x2 y2
    box_scales: Tensor  # (N, 1, 4) factors from `boxes` to pixels
    hidden_states: Tensor  # (N, Q, D) inputs of the final classifier


class TransformersDetector(Detector):
    """A transformers object detection model. `encode` runs all of it, including the decoder.

    Args:
        model: The transformers model. Its layers are modified in place.
        family: Its loss and post-processing.
        processor_settings: The JSON settings of its image processor.
        output_names: The class name of each output, without a softmax model's background.
    """

    framework = "transformers"
    keeps_other_classes = True
    supports_crops = False
    has_box_features = True
    finetune_learning_rate = 2e-5  # empirical
    size_multiple = 1

    def __init__(
        self,
        model: Any,
        family: ModelFamily,
        processor_settings: dict[str, Any],
        output_names: OutputNames,
    ) -> None:
        self.family = family
        self.processor_settings = processor_settings
        self.background = -1 if family.uses_softmax else None
        if family.uses_softmax:
            output_names = (*output_names, None)
        preprocessing = parse_preprocessing(processor_settings, "the model")
        super().__init__(model.requires_grad_(), output_names, preprocessing)
        self.original_output_names = output_names
        freeze_norms(model)
        for module in self._find_modules(_HEAD_PATTERN):
            if type(module) is nn.Linear:  # reduced precision would tie scores and quantize boxes
                module.__class__ = Float32Linear
        for module in self._find_modules(_INPUT_PROJECTION_PATTERN):
            module.register_forward_hook(_record_feature_map)
        accelerate_model(model.eval(), self._run_dummy_input)
        self.train()

    @property
    def preprocessing(self) -> Preprocessing:
        """The input transform. Assigning one rounds a fixed size to one that the model accepts."""
        return self._preprocessing

    @preprocessing.setter
    def preprocessing(self, preprocessing: Preprocessing) -> None:
        self._preprocessing = constrain_preprocessing(
            preprocessing, self.processor_settings, self.family.size_constraint
        )

    def encode(self, images: ImageBatch) -> Features:
        # Training cannot be captured: the models read tensors and sample LayerDrop on the host.
        return self._compute_features(
            self.normalize_images(images), images.sizes, allow_cuda_graph=not self.training
        )

    def losses(self, features: Features, targets: Targets) -> dict[str, Tensor]:
        features = cast(_QueryFeatures, features)
        targets = targets._replace(boxes=targets.boxes / features.box_scales)
        losses = self.family.criterion(self._select_class_logits(features), features.boxes, targets)
        group_count = self.family.group_count if len(features.logits) > 1 else 1
        return {name: loss / group_count for name, loss in losses.items()}

    @torch.no_grad()
    def detect(self, features: Features) -> Detections:
        features = cast(_QueryFeatures, features)
        class_scores = self._compute_scores(features)
        if self.family.uses_softmax:  # one class per query
            scores, labels = class_scores.max(2)
            scores, query_indices = select_topk(scores, self.family.max_detections)
            labels = batched_gather(labels, query_indices)
        else:  # the best (query, class) pairs
            scores, pair_indices = select_topk(class_scores.flatten(1), self.family.max_detections)
            query_indices = pair_indices // len(self.classes)
            labels = pair_indices % len(self.classes)
        boxes = batched_gather(features.boxes[-1], query_indices) * features.box_scales
        valid_mask = scores > SCORE_THRESHOLD
        return Detections(boxes, labels.where(valid_mask, PADDING_LABEL), scores * valid_mask)

    def object_features(self, features: Features, count: int) -> Tensor:
        features = cast(_QueryFeatures, features)
        query_scores = self._compute_scores(features).amax(2)
        return select_top_vectors(features.hidden_states, query_scores, count)

    def predict_candidates(self, images: ImageBatch) -> Candidates:
        # The final classifier's name differs between models, but it is the decoder's last to run.
        calls: list[tuple[Any, Tensor]] = []

        def record_call(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            calls.append((layer, inputs[0]))

        with ExitStack() as hooks:
            for layer in self._find_modules(rf"^(?!model\.enc_).*({_CLASSIFIER_PATTERN})"):
                if isinstance(layer, nn.Linear):
                    hooks.enter_context(layer.register_forward_pre_hook(record_call))
            features = self._compute_features(self.normalize_images(images), images.sizes)
        classifier, inputs = calls[-1]
        # Some models pass all decoder layers at once, as (L, N, Q, D).
        vectors = inputs.reshape(-1, *inputs.shape[-3:])[-1].float()
        boxes = features.boxes[-1] * features.box_scales
        valid_mask = torch.ones_like(boxes[..., 0], dtype=torch.bool)
        scores = self._compute_scores(features)
        return Candidates(boxes, valid_mask, vectors, scores, classifier, exclusive=True)

    def get_class_layers(self) -> Iterator[ClassLayer]:
        modules = self._find_modules(_CLASSIFIER_PATTERN)
        # Keyed by weight, so that tied layers are yielded once.
        layers = {id(module.weight): module for module in modules if hasattr(module, "weight")}
        # Two-stage Deformable DETR ranks its proposals by the first output of an extra classifier.
        is_two_stage = getattr(self.model.config, "two_stage", False)
        objectness_weight = self.model.class_embed[-1].weight if is_two_stage else None
        for layer in layers.values():
            yield ClassLayer(
                layer,
                extra_outputs=1 if isinstance(layer, nn.Embedding) else 0,  # the padding entry
                init_bias=0.0 if self.family.uses_softmax else PRIOR_LOGIT,
                first_is_objectness=layer.weight is objectness_weight,
            )

    def freeze_stages(self, count: int) -> None:
        for backbone in self._find_modules(_CNN_BACKBONE_PATTERN):
            freeze_early_stages(backbone, count)
        for backbone in self._find_modules(_VIT_BACKBONE_PATTERN):
            if backbone.config.patch_size <= 2**count:  # the stride of all its layers
                backbone.requires_grad_(False)

    def get_architecture(self) -> dict[str, Any]:
        config = json.loads(self._build_config().to_json_string(use_diff=False))
        for key in "_name_or_path", "transformers_version":
            config.pop(key, None)
        return {"config": config, "processor": self._get_processor_settings()}

    def export(self, directory: Path, final_directory: Path) -> None:
        with (
            suppress_transformers_logging(),
            convert_to_user_error(directory, "cannot write", safetensors.SafetensorError),
        ):
            model = transformers.AutoModelForObjectDetection.from_config(self._build_config())
            # Assign instead of copying: a new model ties layers that a checkpoint may have untied.
            model.load_state_dict(self.get_framework_state_dict(), assign=True)
            model.save_pretrained(directory)
        write_json(directory / "preprocessor_config.json", self._get_processor_settings())

    def get_saved_state_dict(self) -> Mapping[str, Tensor]:
        """Return the weights under the hub's keys, which all transformers versions accept."""
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            self.export(directory, directory)
            return safetensors.torch.load((directory / "model.safetensors").read_bytes())

    def _find_modules(self, pattern: str) -> list[Any]:
        return [module for name, module in self.model.named_modules() if re.search(pattern, name)]

    def _run_dummy_input(self) -> list[Tensor]:
        """Measure the feature sizes, and return outputs for `accelerate_model` to trace."""
        pixels = torch.zeros(1, 3, DUMMY_INPUT_SIDE, DUMMY_INPUT_SIDE, requires_grad=True)
        features = self._compute_features(pixels, torch.full((1, 2), DUMMY_INPUT_SIDE))
        self.feature_channels = [level.shape[1] for level in features.maps]
        self.box_feature_size = features.hidden_states.shape[2]
        return [features.logits, features.boxes]

    def _compute_features(
        self, pixels: Tensor, sizes: Tensor, allow_cuda_graph: bool = False
    ) -> _QueryFeatures:
        """Run the model on normalized (N, 3, H, W) `pixels` with (N, 2) unpadded `sizes`."""
        if padded_size := get_padded_size(self._get_processor_settings()):
            right_padding: Any = torch.sym_max(0, padded_size[0] - pixels.shape[3])
            bottom_padding: Any = torch.sym_max(0, padded_size[1] - pixels.shape[2])
            pixels = F.pad(pixels, (0, right_padding, 0, bottom_padding))
        if self.family.size_constraint:
            pixels = self.family.size_constraint.pad_images(pixels, sizes)
        # With a `pad_size`, transformers trains on boxes that are normalized by the padded size.
        if padded_size or not self.family.uses_pixel_mask:
            widths = torch.full_like(sizes[:, 0], pixels.shape[3])
            heights = torch.full_like(sizes[:, 0], pixels.shape[2])
            reference_sizes = torch.stack([widths, heights], 1)
        else:
            reference_sizes = sizes

        if allow_cuda_graph:
            outputs = run_with_cuda_graph(self.model, self._run_model, pixels, sizes)
        else:
            outputs = self._run_model(pixels, sizes)
        logits, boxes, hidden_states, *feature_maps = outputs
        if not hasattr(self, "strides"):  # the first call is on the dummy input
            self.strides = [round(pixels.shape[3] / level.shape[3]) for level in feature_maps]
        box_scales = reference_sizes.repeat(1, 2)[:, None]
        return _QueryFeatures(
            feature_maps, self.strides, sizes, logits, boxes, box_scales, hidden_states
        )

    def _run_model(self, pixels: Tensor, sizes: Tensor) -> list[Tensor]:
        """Return the logits, boxes, hidden states and maps of `_QueryFeatures`, as a flat list."""
        mask_argument = {}
        if self.family.uses_pixel_mask:
            mask_argument = {"pixel_mask": make_padding_mask(sizes, *pixels.shape[2:]).long()}
        feature_maps: list[Tensor] = []
        token = _recorded_maps.set(feature_maps)
        try:
            with self._select_function_mode(pixels):
                outputs = self.model(pixels, **mask_argument)
        finally:
            _recorded_maps.reset(token)

        hidden_states = outputs.last_hidden_state[:, -outputs.logits.shape[1] :]
        if self.model.training:
            logits, boxes = stack_training_outputs(self.model, self.family, outputs)
            hidden_states = hidden_states[:, : logits.shape[2]]  # the first group of queries
        else:
            logits, boxes = outputs.logits[None], outputs.pred_boxes[None]
        logits, boxes = logits.float(), box_convert(boxes.float(), "cxcywh", "xyxy")
        return [logits, boxes, hidden_states, *feature_maps]

    def _select_function_mode(self, pixels: Tensor) -> AbstractContextManager[Any]:
        """Return a context that replaces the operators that cannot run on `pixels`."""
        if torch.compiler.is_exporting() and self.model.config.model_type == "rf_detr":
            return MatrixBicubicResize()
        return CpuGridSample() if pixels.is_mps and torch.is_grad_enabled() else nullcontext()

    def _select_class_logits(self, features: _QueryFeatures) -> Tensor:
        """Return every layer's logits of the active classes; for softmax, background first."""
        if self.family.uses_softmax:
            return self.outputs.select_softmax_logits(features.logits)
        return self.outputs.select_class_outputs(features.logits)

    def _compute_scores(self, features: _QueryFeatures) -> Tensor:
        """Return the final layer's (N, Q, classes) probabilities, without gradients."""
        logits = self._select_class_logits(features)[-1].detach()
        return logits.softmax(2)[..., 1:] if self.family.uses_softmax else logits.sigmoid()

    def _get_processor_settings(self) -> dict[str, Any]:
        return update_processor_settings(self.processor_settings, self.preprocessing)

    def _build_config(self) -> Any:
        """Return a copy of the model's config, with the current class names."""
        config = copy.deepcopy(self.model.config)
        if self.outputs.names != self.original_output_names:
            names = format_output_names(self.outputs.names[: self.background])
            config.id2label = dict(enumerate(names))
            config.label2id = {name: index for index, name in enumerate(names)}
        return config


@contextmanager
def suppress_transformers_logging() -> Iterator[None]:
    """Hide transformers' progress bars and loading reports. vda checks the loaded keys itself."""
    logging = transformers.logging
    verbosity, had_progress_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()
