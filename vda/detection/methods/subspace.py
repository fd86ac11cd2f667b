"""Subspace alignment of object features (Raj, Namboodiri and Tuytelaars 2015).

The paper aligns the input of R-CNN's classifier, whose proposals are not learned. In Faster R-CNN,
a domain shift also affects the proposals and the box regression, which a new classifier cannot
repair. So the alignment can also act on a backbone stage, which every head depends on.
"""

import copy
import logging
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import PositiveInt, ValidationInfo, model_validator

from vda.core.subspaces import FeatureMatrix
from vda.data.dataset import Dataset
from vda.detection.detectors.base import Detector
from vda.detection.methods.base import BaseMethodOptions, Method, RunContext
from vda.detection.methods.box_features import (
    BOX_CLASSIFIER_KEY,
    BoxFeatures,
    extract_box_features,
    get_log_odds,
    require_box_features,
    set_log_odds,
)
from vda.detection.methods.stage_features import (
    find_stage_readers,
    fold_affine_map,
    sample_object_cells,
)
from vda.detection.pseudo_labels.target_views import VIEW_IMAGE_COUNT, predict_target_views
from vda.engine.acceleration.layers import FastConv2d
from vda.errors import UserError
from vda.options import SAVED_RUN_CONTEXT, Fraction01

if TYPE_CHECKING:
    from vda.classification.shallow.base import LinearAligner

log = logging.getLogger(__name__)

MIN_SOURCE_IOU = 0.7  # with the ground truth, for a source box to define its class's subspace
# The remaining values are empirical.
MAX_IMAGES_PER_DOMAIN = 600
MAX_STAGE_IMAGES_PER_DOMAIN = 150
RIDGE = 0.05  # relative to the mean variance of the aligned source
DEVIATION_OFFSET = 0.05  # relative to the mean standard deviation; it bounds a dead channel's gain


class SubspaceOptions(BaseMethodOptions):
    """ADAPT.SUBSPACE. docs/methods.md describes the keys."""

    changes_training = False
    replaces_box_classifier = True

    layer: Literal["auto", "backbone", "classifier"] = "auto"
    aligner: Literal["sa", "coral", "tca"] = "sa"
    components: PositiveInt = 100
    threshold: Fraction01 = 0.4
    min_boxes: PositiveInt = 100

    @model_validator(mode="before")
    @classmethod
    def _migrate_version_1(cls, values: Any, info: ValidationInfo) -> Any:
        is_saved = info.context == SAVED_RUN_CONTEXT and isinstance(values, dict)
        return {"LAYER": "classifier"} | values if is_saved else values

    def build(self, detector: Detector) -> Method:
        require_box_features(detector, "ADAPT.SUBSPACE")
        if self.layer == "backbone" and not find_stage_readers(detector):
            raise UserError(
                "ADAPT.SUBSPACE.LAYER backbone needs a ResNet with frozen batch norm. "
                "Use LAYER classifier."
            )
        return Subspace(self)

    def build_aligner(self) -> "LinearAligner":
        """Return a new instance of the feature aligner that `aligner` names."""
        from vda.classification import CORAL, TCA, SubspaceAlignment  # slow to import

        if self.aligner == "coral":
            return CORAL()
        return (SubspaceAlignment if self.aligner == "sa" else TCA)(self.components)


class Subspace(Method):
    """Applies `align_backbone_stage` or `align_box_classifier` to the final detector."""

    def __init__(self, options: SubspaceOptions) -> None:
        super().__init__()
        self.options = options

    def prepare(self, context: RunContext) -> None:
        self.source, self.target = context.source, context.target

    def after_training(self, detector: Detector) -> dict[str, Any]:
        layer, outcomes = "backbone", self._try_backbone(detector)
        if not outcomes:
            layer = "classifier"
            outcomes = align_box_classifier(detector, self.source, self.target, self.options)
        return {BOX_CLASSIFIER_KEY: outcomes, "subspace_layer": layer}

    def _try_backbone(self, detector: Detector) -> dict[str, dict[str, Any]] | None:
        """Return the result of `align_backbone_stage`, or None with `detector` unchanged.

        With LAYER auto, the alignment must raise the stability of the target's detections. It
        lowers it where the objects themselves differ between the domains.
        """
        if self.options.layer == "classifier" or not (readers := find_stage_readers(detector)):
            return None
        arguments = detector, readers, self.source, self.target, self.options
        if self.options.layer == "backbone":
            return align_backbone_stage(*arguments)
        original_state = copy.deepcopy(detector.state_dict())
        images = self.target.subsample(VIEW_IMAGE_COUNT)
        old_stability = predict_target_views(detector, images).compute_stability()
        outcomes = align_backbone_stage(*arguments)
        if not any(outcome["adapted"] for outcome in outcomes.values()):
            return None
        new_stability = predict_target_views(detector, images).compute_stability()
        log.info(
            "Aligning the backbone changes stability from %.2f to %.2f",
            old_stability,
            new_stability,
        )
        if new_stability > old_stability:
            return outcomes
        detector.load_state_dict(original_state)
        return None


def align_backbone_stage(
    detector: Detector,
    readers: list[FastConv2d],
    source: Dataset,
    target: Dataset,
    options: SubspaceOptions,
) -> dict[str, dict[str, Any]]:
    """Make `readers` map the target's object features to the source's, in place.

    Args:
        detector: The detector that contains `readers`.
        readers: The result of `find_stage_readers`.
        source: Labelled images, with the classes of `detector`.
        target: Unlabelled images.
        options: The method's settings. `min_boxes` applies to all classes together.

    Returns:
        By class name: whether it was "adapted", and its "source" and "target" box counts.
    """
    source_cells, target_cells = (
        sample_object_cells(
            detector, readers[0], dataset.subsample(MAX_STAGE_IMAGES_PER_DOMAIN), min_score
        )
        for dataset, min_score in [
            (source.select_images_with_objects(), None),
            (target, options.threshold),
        ]
    )
    box_totals = int(source_cells.box_counts.sum()), int(target_cells.box_counts.sum())
    can_adapt = min(box_totals) >= options.min_boxes
    if can_adapt:
        aligner = options.build_aligner()
        affine_map = fit_target_to_source_map(aligner, source_cells.vectors, target_cells.vectors)
        for reader in readers:
            fold_affine_map(reader, *affine_map)
    else:
        log.warning(
            "The backbone is unchanged: it has %d source and %d target boxes; MIN_BOXES is %d",
            *box_totals,
            options.min_boxes,
        )
    return {
        class_name: {"adapted": can_adapt, "source": int(source_count), "target": int(target_count)}
        for class_name, source_count, target_count in zip(
            detector.classes, source_cells.box_counts, target_cells.box_counts, strict=True
        )
    }


def fit_target_to_source_map(
    aligner: "LinearAligner", source: FeatureMatrix, target: FeatureMatrix
) -> tuple[FeatureMatrix, FeatureMatrix]:
    """Return the (D, D) matrix and (D,) offset that map `target` (Nt, D) to `source` (Ns, D).

    Each domain is standardized, as in Fernando et al. 2013, and then aligned. A ridge regression
    from the aligned source back to the source takes the role of the retrained classifier. It
    shrinks towards the identity, and directions outside the target's subspace are left unchanged,
    so two equal domains give the identity.
    """
    deviation_offset = DEVIATION_OFFSET * source.std(0).mean() or 1
    source_deviations = source.std(0) + deviation_offset
    target_deviations = target.std(0) + deviation_offset
    standardized_source = (source - source.mean(0)) / source_deviations
    standardized_target = (target - target.mean(0)) / target_deviations
    source_projection, target_projection = aligner.align(standardized_source, standardized_target)

    aligned_source, basis = source_projection(standardized_source), target_projection.matrix
    residuals = standardized_source - aligned_source @ np.linalg.pinv(basis)
    gram = aligned_source.T @ aligned_source
    gram += (RIDGE * gram.diagonal().mean() or 1) * np.eye(len(gram))
    matrix = np.eye(len(basis)) + basis @ np.linalg.solve(gram, aligned_source.T @ residuals)
    matrix *= source_deviations / target_deviations[:, None]
    return matrix, source.mean(0) - target.mean(0) @ matrix


def align_box_classifier(
    detector: Detector,
    source: Dataset,
    target: Dataset,
    options: SubspaceOptions,
    aligner: "LinearAligner | None" = None,
) -> dict[str, dict[str, Any]]:
    """Refit each class's row of the box classifier, in place, on aligned source features.

    A class's source subspace comes from the boxes that match its ground truth, and its target
    subspace from the boxes with a high score for it.

    Departures from the paper: the classifier is logistic, not an SVM. Its bias is set so that as
    many target boxes pass `options.threshold` as before, since centring on those boxes would
    otherwise raise every score.

    Args:
        detector: A detector with box features.
        source: Labelled images, with the classes of `detector`.
        target: Unlabelled images.
        options: The method's settings.
        aligner: Overrides `options.aligner`.

    Returns:
        By class name: whether it was "adapted", and its "source" and "target" box counts.
    """
    source_boxes = extract_box_features(detector, source.subsample(MAX_IMAGES_PER_DOMAIN))
    target_boxes = extract_box_features(detector, target.subsample(MAX_IMAGES_PER_DOMAIN))
    outcomes = {}
    for label, class_name in enumerate(detector.classes):
        is_positive = source_boxes.labels == label
        source_objects = source_boxes.vectors[is_positive & (source_boxes.ious >= MIN_SOURCE_IOU)]
        target_objects = target_boxes.vectors[target_boxes.scores[:, label] >= options.threshold]
        source_count, target_count = len(source_objects), len(target_objects)
        has_enough_boxes = min(source_count, target_count) >= max(2, options.min_boxes)
        can_adapt = has_enough_boxes and not is_positive.all()
        outcomes[class_name] = {
            "adapted": can_adapt,
            "source": source_count,
            "target": target_count,
        }
        if not can_adapt:
            log.warning(
                "%r keeps its classifier: it has %d source and %d target boxes; MIN_BOXES is %d",
                class_name,
                source_count,
                target_count,
                options.min_boxes,
            )
            continue
        weights = _fit_aligned_classifier(
            aligner or options.build_aligner(),
            source_objects,
            target_objects,
            source_boxes.vectors,
            is_positive,
        )
        old_logits = np.sort(_compute_class_logits(detector, target_boxes, label))
        new_logits = np.sort(target_boxes.vectors @ weights[:-1] + weights[-1])
        weights[-1] += old_logits[-target_count] - new_logits[-target_count]
        set_log_odds(detector, source_boxes.classifier, label, weights)
    return outcomes


def _compute_class_logits(detector: Detector, boxes: BoxFeatures, label: int) -> FeatureMatrix:
    """Return each box's log-odds of class `label`, maximized over that class's outputs."""
    output_count = len(detector.outputs.ids_by_class[label])
    weights = np.array(
        [get_log_odds(detector, boxes.classifier, label, index) for index in range(output_count)]
    )
    return (boxes.vectors @ weights[:, :-1].T + weights[:, -1]).max(1)


def _fit_aligned_classifier(
    aligner: "LinearAligner",
    source_objects: FeatureMatrix,
    target_objects: FeatureMatrix,
    source_vectors: FeatureMatrix,
    is_positive: np.ndarray,
) -> FeatureMatrix:
    """Fit a classifier on the aligned `source_vectors` and fold the target projection into it.

    Returns:
        The (D + 1,) weights and bias, which apply to unprojected target features.
    """
    from vda.classification.shallow.classifiers import Logistic  # slow to import

    source_projection, target_projection = aligner.align(source_objects, target_objects)
    classifier = Logistic().fit(source_projection(source_vectors), is_positive)
    weights = target_projection.matrix @ classifier.coef_[0]
    return np.append(weights, classifier.intercept_[0] - target_projection.mean @ weights)
