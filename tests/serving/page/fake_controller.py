"""A `CameraController` whose statuses and frames are set by the test."""

from dataclasses import replace

import numpy as np

from vda.serving.status import CameraStatus, FrameResult, Preview
from vda.video.tracked_detections import TrackedDetections

TOKEN = "0123456789abcdef-token"
FRAME_SIZE = 1280, 720
BOX = 320.0, 180.0, 960.0, 540.0
MODEL = {"name": "frame-000120", "kind": "adapted", "frame": 120, "agreement": 81.5}


class FakeController:
    def __init__(self, names=("gate", "yard")):
        self.statuses = {
            name: CameraStatus(
                name=name,
                input=f"{name}.mp4",
                state="running",
                frames=500,
                dropped=7,
                frame_rate=12.5,
                latency_p50=0.02,
                latency_p95=0.048,
                drift=0.25,
                learning="active",
                serving_model=MODEL["name"],
                models=[MODEL],
                events=[
                    {"frame": 40, "what": "drift detected"},
                    {"frame": 120, "what": "accepted a model", "time": 1.8e9},
                ],
            )
            for name in names
        }
        self.previews = dict.fromkeys(names)
        self.results, self.actions, self.previewed_names = [], [], set()

    def update(self, name, **fields):
        self.statuses[name] = replace(self.statuses[name], **fields)

    def add_frame(self, name, number=1, colour=(0, 0, 200), classes=("person", "car")):
        """Publish a half-size frame of one `colour`, with `BOX` and a low-scoring detection."""
        detections = TrackedDetections(
            np.array([BOX, (64, 400, 200, 600)], np.float32),
            np.array([0, 1]),
            np.array([0.9, 0.1], np.float32),
            np.array([3, -1]),
            classes,
        )
        result = FrameResult(name, number, number / 10, 1.8e9, FRAME_SIZE, detections)
        self.previews[name] = Preview(np.full((360, 640, 3), colour, np.uint8), result, 0.5)
        self.results.append(result)

    def list_statuses(self):
        return list(self.statuses.values())

    def get_preview(self, name):
        self.previewed_names.add(name)
        return self.previews[name]

    def list_results(self, cursor=None):
        end = len(self.results)
        return [] if cursor is None else self.results[cursor:end], end

    def set_paused(self, name, is_paused):
        self.update(name, learning="paused" if is_paused else "idle")
        self.actions.append((name, "pause" if is_paused else "continue"))

    def roll_back(self, name):
        self.update(name, learning="paused", serving_model=None, models=[])
        self.actions.append((name, "rollback"))
