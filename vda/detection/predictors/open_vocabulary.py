"""Inference with transformers' open-vocabulary detectors, whose classes are text prompts."""

import math
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, groupby, islice
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.ops import box_convert

from vda.data.batches import Detections
from vda.data.images import ImageArray, check_image_array
from vda.detection.detectors.base import MAX_BATCH_INPUT_BYTES, MAX_BATCH_PIXELS
from vda.detection.ops.boxes import clip_boxes, compute_box_sizes, postprocess_detections
from vda.detection.predictor import Prediction, Predictor
from vda.engine.acceleration.layers import Float32Linear
from vda.engine.device import Runtime
from vda.errors import UserError

SCORE_THRESHOLD = 0.005  # on the model's own scores; empirical
# These models score real objects far below 0.5, where tracking and pseudo-labelling would discard
# them. So the odds are scaled to turn the following score of each model type into 0.5. OWL-ViT's is
# the median F1-optimal threshold on four cameras. The others are transformers' default thresholds.
DECISION_THRESHOLDS = {
    "owlvit": 0.07,
    "owlv2": 0.1,
    "grounding-dino": 0.25,
    "mm-grounding-dino": 0.25,
}
NMS_THRESHOLD = 0.5  # IoU
MAX_DETECTIONS = 300  # per image


class OpenVocabularyPredictor(Predictor):
    """A model whose queries each predict a box and a score for every prompt.

    A query takes the class with its highest score, and per-class NMS then removes duplicates.
    Scores are rescaled by `DECISION_THRESHOLDS`, which preserves their order.

    Args:
        name: The model's name, for error messages.
        model: The transformers model. Its layers are modified in place.
        processor: Its tokenizer and image processor.
        prompts: The distinct class names.
        runtime: The device and precision of `predict`.
    """

    # Matches the characters of a class name that are replaced by spaces before tokenizing.
    separator_pattern: ClassVar[str] = "_"

    def __init__(
        self, name: str, model: Any, processor: Any, prompts: tuple[str, ...], runtime: Runtime
    ) -> None:
        self.name, self.prompts, self.runtime = name, prompts, runtime
        self.model = model.requires_grad_(False).to(runtime.device).eval()
        self.tokenizer, self.image_processor = processor.tokenizer, processor.image_processor
        self._encode_prompts(self._tokenize_prompts())

    @property
    def classes(self) -> tuple[str, ...]:
        return self.prompts

    def predict(self, images: Iterable[ImageArray]) -> Iterator[Prediction]:
        """Yield one prediction for each (H, W, 3) uint8 RGB array in `images`, in order.

        Only consecutive images of one size are batched, so a result does not depend on its batch.
        """
        max_pixels = MAX_BATCH_PIXELS.get(self.runtime.device.type, MAX_BATCH_PIXELS["cpu"])
        for (height, width, *_), group in groupby(images, np.shape):
            pending_inputs = map(self._preprocess_image, group)
            for first in pending_inputs:
                batch_size = min(
                    max_pixels // first["pixel_values"][0, 0].numel(),
                    MAX_BATCH_INPUT_BYTES // (height * width * 3),
                )
                batch = [first, *islice(pending_inputs, max(batch_size - 1, 0))]
                inputs = {key: torch.cat([item[key] for item in batch]) for key in first}
                yield from self._predict_batch(inputs, width, height)

    @abstractmethod
    def _encode_prompts(self, token_ids: list[list[int]]) -> None:
        """Prepare the text input from each prompt's `token_ids`, which have no special tokens."""

    @abstractmethod
    def _run_model(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return (N, Q, classes) scores and (N, Q, 4) normalized cx cy w h boxes, in float32."""

    def _get_reference_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the size that normalizes the boxes of an image of `width` and `height`."""
        return width, height

    def _tokenize_prompts(self) -> list[list[int]]:
        prompt_by_ids: dict[tuple[int, ...], str] = {}
        for prompt in self.prompts:
            text = re.sub(self.separator_pattern, " ", prompt).strip().lower()
            ids = tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))
            if set(ids) <= set(self.tokenizer.all_special_ids):
                raise UserError(
                    f"{self.name}: the prompt {prompt!r} has no word that the model's tokenizer "
                    f"knows. Its vocabulary has {len(self.tokenizer)} tokens."
                )
            if ids in prompt_by_ids:
                raise UserError(
                    f"{self.name}: the prompts {prompt_by_ids[ids]!r} and {prompt!r} have the same "
                    "tokens, so the model cannot distinguish them. Remove one."
                )
            prompt_by_ids[ids] = prompt
        return [list(ids) for ids in prompt_by_ids]

    def _preprocess_image(self, image: ImageArray) -> Mapping[str, Tensor]:
        """Return the model's inputs for `image`, as a batch of one on the device."""
        check_image_array(image)
        return self.image_processor(
            np.require(image, requirements=["C_CONTIGUOUS", "WRITEABLE"]),
            input_data_format="channels_last",
            device=self.runtime.device,
            return_tensors="pt",
        ).to(self.runtime.device)

    @torch.no_grad()
    def _predict_batch(
        self, inputs: Mapping[str, Tensor], width: int, height: int
    ) -> list[Prediction]:
        class_scores, boxes = self._run_model(inputs)
        scores, labels = class_scores.max(2)
        box_scales = boxes.new_tensor(self._get_reference_size(width, height) * 2)
        boxes = box_convert(boxes, "cxcywh", "xyxy") * box_scales
        boxes = clip_boxes(boxes, boxes.new_tensor([[width, height]]))
        valid_mask = (scores > SCORE_THRESHOLD) & (compute_box_sizes(boxes) > 0).all(2)
        threshold = DECISION_THRESHOLDS[self.model.config.model_type]
        scores = (scores.logit() - math.log(threshold / (1 - threshold))).sigmoid()
        detections = postprocess_detections(
            Detections(boxes, labels, scores), valid_mask, NMS_THRESHOLD, MAX_DETECTIONS
        )
        rows = zip(*(field.cpu().numpy() for field in detections), strict=True)
        return [padded.select(padded.labels >= 0) for padded in map(Prediction._make, rows)]


class OwlPredictor(OpenVocabularyPredictor):
    """OWL-ViT (Minderer et al. 2022) or OWLv2 (2023): each patch is compared with each prompt."""

    def _encode_prompts(self, token_ids: list[list[int]]) -> None:
        start_id, end_id = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        max_token_count = self.model.config.text_config.max_position_embeddings - 2
        embeddings = []
        for prompt, ids in zip(self.prompts, token_ids, strict=True):
            if len(ids) > max_token_count:
                raise UserError(
                    f"{self.name}: the prompt {prompt!r} has {len(ids)} tokens, and the model "
                    f"accepts {max_token_count}. Shorten it."
                )
            input_ids = torch.tensor([[start_id, *ids, end_id]], device=self.runtime.device)
            embeddings.append(self.model.base_model.get_text_features(input_ids).pooler_output)
        self.text_embeddings = nn.functional.normalize(torch.cat(embeddings))
        del self.model.base_model.text_model  # frees its memory

    def _run_model(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        with self.runtime.autocast():
            feature_map = self.model.image_embedder(inputs["pixel_values"])[0]
        # The heads run in float32: reduced precision would tie scores and quantize boxes.
        features = feature_map.flatten(1, 2).float()
        logits, _ = self.model.class_predictor(features, self.text_embeddings)
        return logits.sigmoid(), self.model.box_predictor(features, feature_map)

    def _get_reference_size(self, width: int, height: int) -> tuple[int, int]:
        if self.model.config.model_type == "owlv2" and self.image_processor.do_pad:
            return max(width, height), max(width, height)  # padded right or down to a square
        return width, height


class GroundingDinoPredictor(OpenVocabularyPredictor):
    """Grounding DINO (Liu et al. 2023), which scores each token of one caption of all prompts.

    A prompt's score is the mean over its own tokens. The maximum, which transformers reports,
    would tie prompts that share a word.
    """

    separator_pattern = "[_.?]"  # the model ends a phrase at "." and "?"

    def _encode_prompts(self, token_ids: list[list[int]]) -> None:
        period_id = self.tokenizer.convert_tokens_to_ids(".")
        phrase_ids = chain.from_iterable([*ids, period_id] for ids in token_ids)
        caption_ids = [self.tokenizer.cls_token_id, *phrase_ids, self.tokenizer.sep_token_id]
        if len(caption_ids) > self.model.config.max_text_len:
            raise UserError(
                f"{self.name}: the {len(token_ids)} prompts have {len(caption_ids)} tokens with "
                f"their separators, and the model accepts {self.model.config.max_text_len}. Give "
                "fewer or shorter prompts."
            )
        token_weights = torch.zeros(self.model.config.max_text_len, len(token_ids))
        start = 1
        for label, ids in enumerate(token_ids):
            token_weights[start : start + len(ids), label] = 1 / len(ids)
            start += len(ids) + 1
        self.token_weights = token_weights.to(self.runtime.device)
        self.input_ids = torch.tensor([caption_ids], device=self.runtime.device)
        self.model.model.text_backbone = _CachedTextEncoder(self.model.model.text_backbone)
        for name, module in self.model.named_modules():
            if "bbox_embed" in name and type(module) is nn.Linear:
                module.__class__ = Float32Linear

    def _run_model(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        input_ids = self.input_ids.expand(len(inputs["pixel_values"]), -1)
        with self.runtime.autocast():
            outputs = self.model(**inputs, input_ids=input_ids)
        # Recomputed in float32, because reduced precision would tie scores.
        logits = self.model.class_embed[-1](
            outputs.intermediate_hidden_states[:, -1].float(),
            outputs.encoder_last_hidden_state_text.float(),
            torch.ones_like(input_ids, dtype=torch.bool),
        )
        return (logits.sigmoid() @ self.token_weights).clamp(max=1), outputs.pred_boxes.float()


class _CachedTextEncoder(nn.Module):
    """Runs `encoder` once, in float32, and then frees it. Every call must have the same caption."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.output: Any = None

    def forward(self, input_ids: Tensor, *arguments: Tensor, **options: Any) -> Any:
        if self.output is None:
            with torch.autocast(input_ids.device.type, enabled=False):
                first_rows = (tensor[:1] for tensor in (input_ids, *arguments))
                self.output = self.encoder(*first_rows, **options)
            del self.encoder
        hidden_states = self.output.last_hidden_state.expand(len(input_ids), -1, -1)
        return type(self.output)(last_hidden_state=hidden_states)
