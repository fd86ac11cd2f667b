"""The serializable form of a shallow classifier: feature extraction, followed by steps."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from vda.classification.features import extract_backbone_features
from vda.classification.saved import Classifier
from vda.classification.shallow.steps import Step, deserialize_step, serialize_step
from vda.core.subspaces import FeatureMatrix, iterate_chunk_slices
from vda.data.samples import Samples
from vda.data.samples.columns import select_columns
from vda.errors import UserError
from vda.options import Options


class FeatureExtraction(Options):
    """How samples are converted to features. The fields are stored in classifier.json.

    Attributes:
        backbone: The timm model that embeds images. Empty if the samples are already features.
        image_size: The backbone's input size, in pixels.
        columns: The names of a table's feature columns, in order.
    """

    backbone: str = ""
    image_size: int = 0
    columns: tuple[str, ...] = ()

    def extract_features(self, samples: Samples, device: str) -> FeatureMatrix:
        """Return the (N, D) features of `samples`. A backbone runs on `device`."""
        has_images = samples.rows is None
        if has_images != bool(self.backbone):
            expected = "images" if self.backbone else "features"
            raise UserError(f"{samples.source}: expected {expected}, like the source")
        if has_images:
            return extract_backbone_features(samples, self.backbone, self.image_size, device)
        return select_columns(samples, self.columns)


class ShallowClassifier(Classifier):
    """A classifier that applies `step` to the `feature_count` features that `extraction` gives."""

    kind = "shallow"

    def __init__(
        self,
        classes: list[str],
        extraction: FeatureExtraction,
        feature_count: int,
        step: Step,
        device: str,
    ) -> None:
        self.classes = classes
        self.extraction = extraction
        self.feature_count = feature_count
        self.step = step
        self.device = device

    def extract_features(self, samples: Samples) -> FeatureMatrix:
        features = self.extraction.extract_features(samples, self.device)
        if features.shape[1] != self.feature_count:
            raise UserError(
                f"{samples.source}: has {features.shape[1]} features, "
                f"but the model expects {self.feature_count}"
            )
        return features

    def predict_proba(self, features: FeatureMatrix) -> FeatureMatrix:
        chunks = iterate_chunk_slices(len(features))
        return np.vstack([self.step(features[chunk]) for chunk in chunks])

    def export_state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        arrays: dict[str, np.ndarray] = {}
        settings = {
            "extraction": self.extraction.model_dump(),
            "width": self.feature_count,
            "steps": serialize_step(self.step, arrays),
        }
        return settings, arrays

    @classmethod
    def from_state(
        cls, classes: list[str], settings: Any, arrays: Mapping[str, np.ndarray], device: str
    ) -> Self:
        extraction = FeatureExtraction.model_validate(settings["extraction"])
        step = deserialize_step(settings["steps"], arrays)
        model = cls(classes, extraction, settings["width"], step, device)
        output_shape = model.predict_proba(np.zeros((1, model.feature_count))).shape
        if output_shape != (1, len(classes)):
            raise ValueError(
                f"its arrays give an output of shape {output_shape}, "
                f"but it lists {len(classes)} classes"
            )
        return model
