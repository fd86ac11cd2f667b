"""The JSON form of statuses and detections."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from vda.serving.status import CameraStatus, FrameResult


def serialize_status(status: CameraStatus, event_count: int | None = None) -> dict[str, Any]:
    """Return the fields of `status`, with its last `event_count` events, or all if None."""
    events = list(status.events)
    start = 0 if event_count is None else max(0, len(events) - event_count)
    return _to_json_value(vars(status) | {"models": list(status.models), "events": events[start:]})


def serialize_result(result: FrameResult, min_score: float) -> dict[str, Any]:
    """Return `result` with its detections whose score is at least `min_score`."""
    boxes, labels, scores, ids, classes = result.detections
    is_kept = (scores >= min_score) & np.isfinite(boxes).all(axis=1)
    columns = (
        boxes[is_kept].astype(float).round(2),
        labels[is_kept],
        scores[is_kept].astype(float).round(4),
        ids[is_kept],
    )
    header = {
        "camera": result.camera,
        "frame": result.number,
        "seconds": result.seconds,
        "time": result.unix_time,
        "latency": result.latency,
        "width": result.size[0],
        "height": result.size[1],
    }
    return _to_json_value(header) | {
        "detections": [
            {"box": box, "class": classes[label], "score": score, "id": None if id_ < 0 else id_}
            for box, label, score, id_ in zip(*(column.tolist() for column in columns), strict=True)
        ]
    }


def replace_surrogates(text: str) -> str:
    """Return `text` with "?" for each undecodable byte of a file name, which UTF-8 cannot hold."""
    return text.encode(errors="replace").decode()


def _to_json_value(value: Any) -> Any:
    """Return a copy of `value` without NumPy scalars, non-finite numbers and surrogates."""
    if isinstance(value, str):
        return replace_surrogates(value)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _to_json_value(item) for key, item in value.items()}
    return value
