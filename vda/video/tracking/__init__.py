"""Multi-object tracking: link detections across frames, and smooth the tracks."""

from vda.video.tracking.camera import CameraMotion
from vda.video.tracking.kalman import smooth
from vda.video.tracking.tracker import Tracker, TrackingResult

__all__ = ["CameraMotion", "Tracker", "TrackingResult", "smooth"]
