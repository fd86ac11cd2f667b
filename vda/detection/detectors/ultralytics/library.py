"""The only import of Ultralytics, with its network access disabled and its side effects undone."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import torch
from PIL import Image

from vda.errors import UserError

MIN_VERSION = 8, 4, 190  # as in pyproject.toml
IMPORT_ENVIRONMENT = {
    "YOLO_OFFLINE": "1",
    "YOLO_AUTOINSTALL": "0",
    "YOLO_VERBOSE": "0",
    # With a rank, the import waits at a barrier for the other processes.
    "RANK": "-1",
    "LOCAL_RANK": "-1",
}
# The attributes that the import replaces, some of them only on Windows or with a recent NumPy.
PATCHED_ATTRIBUTES = (
    (torch, "save"),
    (Image, "open"),
    (np, "issubdtype"),
    *((cv2, name) for name in ("imread", "imwrite", "imshow")),
)


@contextmanager
def _isolate_import() -> Iterator[None]:
    """Switch Ultralytics offline, and afterwards restore the global state that it changes."""
    environment, opencv_thread_count = os.environ.copy(), cv2.getNumThreads()
    attributes = [(module, name, getattr(module, name)) for module, name in PATCHED_ATTRIBUTES]
    with (
        TemporaryDirectory() as settings_directory,
        warnings.catch_warnings(),
        np.printoptions(),
        torch._tensor_str.printoptions(),
    ):
        os.environ.update(IMPORT_ENVIRONMENT, YOLO_CONFIG_DIR=settings_directory)
        try:
            yield
        finally:
            for name in os.environ.keys() - environment.keys():
                del os.environ[name]
            os.environ.update(environment)
            cv2.setNumThreads(opencv_thread_count)
            for module, name, value in attributes:
                setattr(module, name, value)


with _isolate_import():
    _is_first_import = "ultralytics.utils" not in sys.modules
    from ultralytics import __version__

    if tuple(map(int, __version__.split(".")[:3])) < MIN_VERSION:
        raise UserError(
            f"Ultralytics {__version__} is installed, but vda needs at least "
            f"{'.'.join(map(str, MIN_VERSION))}. Upgrade it: newer releases read older checkpoints."
        )
    from ultralytics import utils
    from ultralytics.nn import modules
    from ultralytics.nn.tasks import DetectionModel
    from ultralytics.utils.tal import TaskAlignedAssigner

    if _is_first_import:  # otherwise these are the user's own settings
        utils.SETTINGS["sync"] = False  # analytics

# The defaults of `predict` in the installed release. Earlier ones have them in default.yaml.
NMS_THRESHOLD: float = getattr(utils, "PREDICT_IOU", utils.DEFAULT_CFG.iou)
MAX_DETECTIONS: int = getattr(utils, "PREDICT_MAX_DET", utils.DEFAULT_CFG.max_det)

__all__ = ["DetectionModel", "TaskAlignedAssigner", "__version__", "modules"]
