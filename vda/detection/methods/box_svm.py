"""ADAPT.BOX_SVM: adapting the box classifier to target images with a linear transfer method."""

import logging
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator

from vda.data.dataset import Dataset
from vda.detection.detectors.base import Detector
from vda.detection.methods.base import BaseMethodOptions, Method, RunContext
from vda.detection.methods.box_features import (
    BOX_CLASSIFIER_KEY,
    BoxFeatures,
    add_log_odds,
    extract_box_features,
    require_box_features,
    set_log_odds,
)
from vda.detection.methods.cell_templates import CellTemplateHead

log = logging.getLogger(__name__)

# Empirical. The cells of a box have 6 to 12 times as many values as its feature vector.
MAX_IMAGES_PER_DOMAIN = 200
MAX_CELL_IMAGES_PER_DOMAIN = 100

BoxMethod = Literal[
    "a_svm",
    "pmt_svm",
    "mmdt",
    "taylor",
    "smooth_pmt_svm",
    "smooth_mmdt",
    "cell_a_svm",
    "deformable_svm",
    "cell_weighted_svm",
    "self_paced",
]
TRACK_METHODS = "smooth_pmt_svm", "smooth_mmdt"
CELL_METHODS = "cell_a_svm", "deformable_svm", "cell_weighted_svm", "self_paced"
RESIDUAL_METHODS = "taylor", *CELL_METHODS  # these add to the detector's log-odds


class BoxSVMOptions(BaseMethodOptions):
    """ADAPT.BOX_SVM. docs/box_classifiers.md describes the keys."""

    changes_training = False
    replaces_box_classifier = True

    labelled: str | None = None
    method: BoxMethod = "taylor"

    @model_validator(mode="after")
    def _check_labelled(self) -> Self:
        if self.method == "self_paced" and self.labelled:
            raise ValueError("METHOD self_paced reads no labels: remove LABELLED")
        if self.method != "self_paced" and not self.labelled:
            raise ValueError(f"METHOD {self.method} needs a labelled target dataset in LABELLED")
        return self

    def build(self, detector: Detector) -> Method:
        require_box_features(detector, "ADAPT.BOX_SVM")
        _get_cell_head(detector, self.method)  # raises UserError if it is unsupported
        return BoxSVM(self)

    @property
    def needs_target(self) -> bool:  # type: ignore[override]
        return self.method in (*TRACK_METHODS, "self_paced")

    @property
    def input_datasets(self) -> dict[str, str]:
        return {"LABELLED": self.labelled} if self.labelled else {}


class BoxSVM(Method):
    """Applies `adapt_box_classifier` to the final detector."""

    def __init__(self, options: BoxSVMOptions) -> None:
        super().__init__()
        self.options = options

    def prepare(self, context: RunContext) -> None:
        labelled = self.options.labelled
        self.source = context.source
        self.target = context.labelled_datasets[labelled] if labelled else context.target
        self.frames = context.target if self.options.method in TRACK_METHODS else None

    def after_training(self, detector: Detector) -> dict[str, Any]:
        method = self.options.method
        head = _get_cell_head(detector, method)
        max_images = MAX_CELL_IMAGES_PER_DOMAIN if head else MAX_IMAGES_PER_DOMAIN
        cell_layer = head.layers[0] if head else None
        source, target = (
            extract_box_features(detector, dataset.subsample(max_images), cell_layer)
            for dataset in (self.source, self.target)
        )
        clips = extract_clips(detector, self.frames) if self.frames else None
        return {BOX_CLASSIFIER_KEY: adapt_box_classifier(detector, source, target, method, clips)}


class Clips(NamedTuple):
    """Boxes from runs of consecutive, unlabelled video frames."""

    boxes: BoxFeatures
    frame_numbers: NDArray[np.intp]  # by `boxes.image_indices`


def extract_clips(detector: Detector, frames: Dataset) -> Clips:
    """Return the boxes of `detector` in a sample of the video `frames`."""
    from vda.detection.methods.track_smoothness import select_clips  # slow to import

    selected_frames, frame_numbers = select_clips(frames)
    return Clips(extract_box_features(detector, selected_frames), frame_numbers)


def adapt_box_classifier(
    detector: Detector,
    source: BoxFeatures,
    target: BoxFeatures,
    method: BoxMethod,
    clips: Clips | None = None,
) -> dict[str, dict[str, Any]]:
    """Refit each class's row of the box classifier, in place.

    Args:
        detector: The detector that the boxes come from.
        source: Boxes from labelled source images. CELL_METHODS need their `cells`.
        target: Boxes from target images, which are labelled unless `method` is "self_paced".
        method: The transfer method.
        clips: Boxes from target video, for TRACK_METHODS.

    Returns:
        By class name: whether it was "adapted", and its "source" and "target" box counts. With
        `clips`, also the number of "track_links" between consecutive frames.
    """
    from vda.detection.methods.box_transfer import BoxTransfer  # slow to import

    head = _get_cell_head(detector, method)
    outcomes: dict[str, dict[str, Any]] = {}
    weights_by_label = {}
    for label, class_name in enumerate(detector.classes):
        problem = BoxTransfer(source, target, label, head.resolution if head else 0)
        if method == "self_paced":
            problem.generate_pseudo_labels()
        outcome = outcomes[class_name] = {
            "adapted": problem.is_solvable,
            "source": int((problem.source.signs > 0).sum()),
            "target": int((problem.target.signs > 0).sum()),
        }
        if not problem.is_solvable:
            log.warning(
                "%r keeps its classifier: both domains need positive and negative boxes", class_name
            )
            continue
        if clips:
            outcome["track_links"] = problem.set_tracks(*clips)
            if not outcome["track_links"]:
                log.warning(
                    "%r has no tracks in DATASETS.UNLABELED, so it is adapted without smoothness",
                    class_name,
                )
        weights_by_label[label] = problem.fit_weights(method)

    rows = np.array(list(weights_by_label.values()))
    if head and weights_by_label:
        rows = head.store_templates(rows, np.vstack([source.cells, target.cells]))
    update_log_odds = add_log_odds if method in RESIDUAL_METHODS else set_log_odds
    for label, weights in zip(weights_by_label, rows, strict=True):
        update_log_odds(detector, source.classifier, label, weights)
    return outcomes


def _get_cell_head(detector: Detector, method: BoxMethod) -> CellTemplateHead | None:
    if method not in CELL_METHODS:
        return None
    return CellTemplateHead(detector, f"ADAPT.BOX_SVM.METHOD {method}")
