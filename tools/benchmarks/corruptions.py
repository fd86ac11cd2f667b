"""Simulated domain shifts for a labelled video.

    python tools/benchmarks/corruptions.py CAMERA CORRUPTION OUTPUT

CAMERA and OUTPUT are directories with video.mp4 and gt.txt.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from vda.data.frames import ALL_FRAMES, open_source, write_video

Corruption = Callable[[np.ndarray, np.random.Generator], np.ndarray]

SMALL_OBJECT_SCALE = 0.3
REFERENCE_SIDE = 500  # lengths in pixels are for a frame whose short side is this long


def scale_length(image: np.ndarray, pixels: float) -> float:
    return pixels * min(image.shape[:2]) / REFERENCE_SIDE


def add_noise(image: np.ndarray, rng: np.random.Generator, std: float | np.ndarray) -> np.ndarray:
    return image + std * rng.standard_normal(image.shape, np.float32)


def simulate_low_light(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    dark = 48 * (image / 255) ** 1.6 * np.array([0.85, 0.9, 1.1], np.float32)
    blurred = cv2.GaussianBlur(dark, (0, 0), scale_length(image, 0.9))
    return add_noise(blurred + 4, rng, np.sqrt(0.9 * blurred + 9))


def simulate_sensor_noise(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return add_noise(0.7 * image + np.array([45, 25, 0], np.float32), rng, 48)


def simulate_blur(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return add_noise(cv2.GaussianBlur(image, (0, 0), scale_length(image, 4.5)), rng, 3)


def simulate_low_resolution(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    scale = 1 / scale_length(image, 6)
    small = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    return cv2.resize(add_noise(small, rng, 3), image.shape[1::-1], interpolation=cv2.INTER_NEAREST)


def simulate_inverted_grey(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    grey = cv2.GaussianBlur(image.mean(2), (0, 0), scale_length(image, 1.5))
    return add_noise(225 - 0.7 * grey, rng, 7)[..., None].repeat(3, 2)


def simulate_small_objects(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Shrink `image` into the top left corner of a heavily blurred copy of itself."""
    thumbnail = cv2.resize(image, (6, 4), interpolation=cv2.INTER_AREA)
    canvas = cv2.resize(thumbnail, image.shape[1::-1], interpolation=cv2.INTER_CUBIC)
    scale = SMALL_OBJECT_SCALE
    small = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    canvas[: small.shape[0], : small.shape[1]] = small
    return add_noise(canvas, rng, 2)


def simulate_rain(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    drops = (rng.random(image.shape[:2], np.float32) < 0.005).astype(np.float32)
    length = round(scale_length(image, 25))
    kernel = cv2.line(
        np.zeros((length, length), np.float32), (length // 3, 0), (length // 2, length), 1
    )
    streaks = cv2.GaussianBlur(cv2.filter2D(drops, -1, kernel), (0, 0), 0.7).clip(0, 1)[..., None]
    wet = 0.5 * cv2.GaussianBlur(image, (0, 0), scale_length(image, 1.5)) + 40
    return wet + 0.8 * streaks * (235 - wet)


def simulate_compression(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    scale = 1 / scale_length(image, 1.6)
    small = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    _, encoded = cv2.imencode(".jpg", small.astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, 5])
    return cv2.resize(np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR)), image.shape[1::-1])


def simulate_dirty_lens(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Veil `image` with a fixed, uneven, brown film."""
    pattern = np.random.default_rng(0).random((5, 7), np.float32)
    opacity = 0.7 + 0.2 * cv2.resize(pattern, image.shape[1::-1], interpolation=cv2.INTER_CUBIC)
    blurred = cv2.GaussianBlur(image, (0, 0), scale_length(image, 2))
    return add_noise(
        blurred + opacity[..., None] * (np.array([170, 140, 100], np.float32) - blurred), rng, 6
    )


TUNING_CORRUPTIONS: dict[str, Corruption] = {
    "low_light": simulate_low_light,
    "sensor_noise": simulate_sensor_noise,
    "blur": simulate_blur,
    "low_resolution": simulate_low_resolution,
    "inverted_grey": simulate_inverted_grey,
    "small_objects": simulate_small_objects,
    "rain": simulate_rain,
}
# No default has been tuned on these.
HELD_OUT_CORRUPTIONS: dict[str, Corruption] = {
    "compression": simulate_compression,
    "dirty_lens": simulate_dirty_lens,
}
CORRUPTIONS = TUNING_CORRUPTIONS | HELD_OUT_CORRUPTIONS


def corrupt_camera(camera: Path, name: str, output_directory: Path) -> None:
    """Write `camera`'s video.mp4 and gt.txt to `output_directory`, under the corruption `name`."""
    source, rng = open_source(camera / "video.mp4"), np.random.default_rng(0)
    size = next(source.frames(range(1, 2))).picture.shape[1::-1]
    images = (
        CORRUPTIONS[name](frame.picture.astype(np.float32), rng).clip(0, 255).astype(np.uint8)
        for frame in source.frames(ALL_FRAMES)
    )
    output_directory.mkdir(parents=True, exist_ok=True)
    write_video(output_directory / "video.mp4", images, size, source.rate)
    rows = np.loadtxt(camera / "gt.txt", delimiter=",")
    if name == "small_objects":
        corners = np.c_[rows[:, 2:4] - 1, rows[:, 2:4] - 1 + rows[:, 4:6]].clip(0, size * 2)
        rows[:, 2:4] = SMALL_OBJECT_SCALE * corners[:, :2] + 1
        rows[:, 4:6] = SMALL_OBJECT_SCALE * (corners[:, 2:] - corners[:, :2])
    np.savetxt(output_directory / "gt.txt", rows, "%g", ",")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("camera", type=Path)
    parser.add_argument("corruption", choices=CORRUPTIONS)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    corrupt_camera(arguments.camera, arguments.corruption, arguments.output)


if __name__ == "__main__":
    main()
