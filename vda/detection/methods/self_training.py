"""Self-training in rounds: pseudo-label the target dataset, then train on it with the source."""

import json
import logging
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from vda.data.classes import find_missing_classes, format_names
from vda.data.dataset import Dataset
from vda.data.domain_mixture import DomainMixtureSampler
from vda.data.fingerprints import compute_dataset_digest
from vda.data.sampling import ImageSampler
from vda.detection.detectors.base import Detector
from vda.detection.image_size import compute_median_object_size
from vda.detection.methods.base import BaseMethodOptions, Method, RunContext
from vda.detection.predictor import Prediction, Predictor
from vda.detection.predictors import load_predictor
from vda.detection.pseudo_labels.agreement import combine_by_agreement
from vda.detection.pseudo_labels.labelers.dino import predict_with_dino_labeler
from vda.detection.pseudo_labels.labelers.dino_features import load_backbone
from vda.detection.pseudo_labels.rounds import load_or_generate_pseudo_labels, predict_dataset
from vda.detection.pseudo_labels.thresholds import threshold_pseudo_labels
from vda.detection.pseudo_labels.tta import (
    convert_predictions_to_dataset,
    fuse_boxes,
)
from vda.engine import distributed
from vda.errors import UserError
from vda.files import compute_digest, write_json
from vda.fingerprints import compute_model_digest
from vda.options import Fraction01

log = logging.getLogger(__name__)

MAX_SOURCE_ZOOM = 2.0  # limit on the zoom, in or out, that MATCH_SIZES applies (empirical)


class SelfTrainingOptions(BaseMethodOptions):
    """ADAPT.SELF_TRAINING. docs/methods.md describes the keys."""

    rounds: PositiveInt = 3
    labeller: str | None = "facebook/dinov2-small"
    labeller_steps: PositiveInt = 1000
    outside_labeller: str | None = None
    max_images: PositiveInt = 3000
    # Without a labeller to veto the teacher's errors, more views and source images limit them.
    scales: tuple[PositiveFloat, ...] = Field(
        default_factory=lambda values: (1.2,) if values.get("labeller") else (1.1, 1.9, 0.8),
        min_length=1,
    )
    target_share: float = Field(
        default_factory=lambda values: 0.8 if values.get("labeller") else 0.5, gt=0, le=1
    )
    match_sizes: bool = True
    paste: Fraction01 = 0.5
    restyle: Fraction01 = 0.5

    def build(self, detector: Detector) -> Method:
        return SelfTraining(self)

    @property
    def input_models(self) -> dict[str, str]:
        names = {"LABELLER": self.labeller, "OUTSIDE_LABELLER": self.outside_labeller}
        return {key: name for key, name in names.items() if name}

    @property
    def uses_outside_labeller(self) -> bool:
        return bool(self.outside_labeller)


class SelfTraining(Method):
    """Pseudo-labels the target at the start of every round and mixes it into the source batches.

    A pseudo-label's score is the geometric mean of the teacher's and the labeller's.
    """

    def __init__(self, options: SelfTrainingOptions) -> None:
        super().__init__()
        self.options = options
        self.outside_labeller: Predictor | None = None

    def prepare(self, context: RunContext) -> None:
        """Load the labellers now, so that a wrong name fails before burn-in."""
        self.context = context
        self.target = context.target.subsample(self.options.max_images)
        if self.options.labeller:
            load_backbone(self.options.labeller)
        if self.options.outside_labeller:
            self.outside_labeller = self._load_outside_labeller(self.options.outside_labeller)

    def get_round_start_steps(self, first_step: int, end_step: int) -> list[int]:
        boundaries = np.linspace(first_step, end_step, self.options.rounds + 1, dtype=int)
        self.start_steps: list[int] = np.unique(boundaries)[:-1].tolist()
        return self.start_steps

    def begin_round(self, start_step: int) -> DomainMixtureSampler:
        """Write the round's pseudo-labels unless they exist, and return a sampler of them."""
        path = self.context.pseudo_label_directory / f"step{start_step}.json"
        generate = partial(self.generate_pseudo_labels, self.start_steps.index(start_step))
        pseudo_labels = load_or_generate_pseudo_labels(
            path, generate, self.target, self.context.teacher.classes
        )
        box_counts = pseudo_labels.count_boxes_by_class()
        log.info(
            "Pseudo-labels from step %d: %s, %d ignore regions",
            start_step,
            ", ".join(f"{count} {name}" for name, count in box_counts.items()),
            pseudo_labels.ignored.sum(),
        )
        return self._build_sampler(pseudo_labels)

    def generate_pseudo_labels(self, round_index: int) -> Dataset:
        """Return the target images with the current pseudo-labels and ignore regions."""
        # Flips alternate between rounds too, so that one view does not confirm its own errors.
        transforms = [
            (scale, index % 2 == 1) for index, scale in enumerate(self.options.scales, round_index)
        ]
        classes = self.context.source.classes
        predictions = predict_dataset(self.context.teacher, self.target, classes, transforms)
        if self.options.labeller:
            predictions = list(map(combine_by_agreement, predictions, self._dino_predictions))
        if self.outside_labeller:
            # It may find objects that the teacher cannot, so neither has a veto.
            pairs = zip(predictions, self._outside_predictions, strict=True)
            predictions = list(map(fuse_boxes, pairs))
        return threshold_pseudo_labels(
            convert_predictions_to_dataset(self.target, classes, predictions)
        )

    def _load_outside_labeller(self, name: str) -> Predictor:
        context, classes = self.context, self.context.source.classes
        device = str(context.runtime.device)
        predictor = load_predictor(name, device, context.teacher.precision, classes=classes)
        if missing_classes := find_missing_classes(classes, predictor.classes):
            raise UserError(
                f"{name} has no class {format_names(missing_classes)}. Use DATASETS.CLASS_MAP to "
                f"rename the dataset's class to one of {format_names(predictor.classes)}."
            )
        if isinstance(predictor, Detector):
            predictor.set_active_classes(classes)
        return predictor

    def _build_sampler(self, pseudo_labels: Dataset) -> DomainMixtureSampler:
        options, source_sampler = self.options, self.context.source_sampler
        resize = source_sampler.resize
        target_sampler = ImageSampler(
            [pseudo_labels], resize, source_sampler.augmentation, (*source_sampler.seed, 1)
        )
        if options.match_sizes and not pseudo_labels.ignored.all():
            target_size = compute_median_object_size(pseudo_labels, resize)
            source_size = compute_median_object_size(self.context.source, resize)
            zoom = np.clip(target_size / source_size, 1 / MAX_SOURCE_ZOOM, MAX_SOURCE_ZOOM)
            source_sampler = source_sampler.scale_zoom(float(zoom))
        return DomainMixtureSampler(
            source_sampler, target_sampler, options.target_share, options.paste, options.restyle
        )

    @cached_property
    def _dino_predictions(self) -> list[Prediction]:
        """The DINO labeller's prediction for each target image, the same in every round."""
        options, context = self.options, self.context
        assert options.labeller
        digests = compute_model_digest(options.labeller), compute_dataset_digest(context.source)
        resize = context.teacher.preprocessing.resize
        cache_key = digests, resize, options.labeller_steps, context.seed
        return self._load_or_predict(partial(self._predict_with_dino, options.labeller), *cache_key)

    @cached_property
    def _outside_predictions(self) -> list[Prediction]:
        """The outside labeller's prediction for each target image, the same in every round."""
        assert self.outside_labeller and self.options.outside_labeller
        predict = partial(
            predict_dataset,
            self.outside_labeller,
            self.target,
            self.context.source.classes,
            progress_title="outside labeller",
        )
        return self._load_or_predict(predict, compute_model_digest(self.options.outside_labeller))

    def _load_or_predict(
        self, predict: Callable[[], list[Prediction]], *cache_key: object
    ) -> list[Prediction]:
        """Return `predict()`, cached on disk for a resumed run and for other runs of a study."""
        classes = self.context.source.classes
        digest = compute_digest(*cache_key, classes, compute_dataset_digest(self.target))
        path = self.context.cache_directory / f"opinions-{digest}.json"
        is_main_process = distributed.get_rank() == 0
        serialized = distributed.broadcast_object(
            json.loads(path.read_bytes()) if is_main_process and path.exists() else None
        )
        if serialized is None:
            serialized = [prediction.to_lists() for prediction in predict()]
            if is_main_process:
                write_json(path, serialized, indent=None)
        return [Prediction.from_lists(*columns) for columns in serialized]

    def _predict_with_dino(self, backbone_name: str) -> list[Prediction]:
        """Train and run the DINO labeller in the first process, and broadcast its predictions."""
        context, predictions = self.context, None
        if distributed.get_rank() == 0:
            predictions = predict_with_dino_labeler(
                backbone_name,
                context.source,
                self.target,
                context.teacher.preprocessing.resize,
                self.options.labeller_steps,
                context.seed,
                context.runtime,
                context.cache_directory,
            )
        return distributed.broadcast_object(predictions)
