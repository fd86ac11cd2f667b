"""Adapt an object detector to new images without new labels, and see whether it helped.

The main functions are available here, as in `vda.adapt`. Each is imported on first use, so that
`import vda` does not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vda.classification.classify import classify as classify
    from vda.classification.saved import load_classifier as load_classifier
    from vda.data.frames import open_source as open_source
    from vda.data.images import read_image as read_image
    from vda.detection.config import TrainConfig as TrainConfig
    from vda.detection.detectors import load_detector as load_detector
    from vda.detection.export import export as export
    from vda.detection.predictor import Prediction as Prediction
    from vda.detection.predictor import Predictor as Predictor
    from vda.detection.predictors import load_predictor as load_predictor
    from vda.detection.train import train as train
    from vda.detection.transfer.config import StudyConfig as StudyConfig
    from vda.detection.transfer.study import transfer as transfer
    from vda.errors import UserError as UserError
    from vda.evaluation.average_precision import evaluate as evaluate
    from vda.evaluation.segmentation import evaluate_masks as evaluate_masks
    from vda.evaluation.tracking import evaluate_tracks as evaluate_tracks
    from vda.logs import log_to_console as log_to_console
    from vda.segmentation.models import load_segmenter as load_segmenter
    from vda.segmentation.segment import segment as segment
    from vda.serving.commands import adapt as adapt
    from vda.serving.commands import stream as stream
    from vda.serving.detect import detect as detect
    from vda.video.online_adapter import OnlineAdapter as OnlineAdapter
    from vda.video.tracked_detections import TrackedDetections as TrackedDetections
    from vda.video.tracking import Tracker as Tracker
    from vda.video.tracking.files import track as track

__version__ = "0.1.0"

_MODULE_BY_NAME = {
    "OnlineAdapter": "video.online_adapter",
    "Prediction": "detection.predictor",
    "Predictor": "detection.predictor",
    "StudyConfig": "detection.transfer.config",
    "TrackedDetections": "video.tracked_detections",
    "Tracker": "video.tracking",
    "TrainConfig": "detection.config",
    "UserError": "errors",
    "adapt": "serving.commands",
    "classify": "classification.classify",
    "detect": "serving.detect",
    "evaluate": "evaluation.average_precision",
    "evaluate_masks": "evaluation.segmentation",
    "evaluate_tracks": "evaluation.tracking",
    "export": "detection.export",
    "load_classifier": "classification.saved",
    "load_detector": "detection.detectors",
    "load_predictor": "detection.predictors",
    "load_segmenter": "segmentation.models",
    "log_to_console": "logs",
    "open_source": "data.frames",
    "read_image": "data.images",
    "segment": "segmentation.segment",
    "stream": "serving.commands",
    "track": "video.tracking.files",
    "train": "detection.train",
    "transfer": "detection.transfer.study",
}

__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *__all__])
