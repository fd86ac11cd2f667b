"""Synthetic boxes and camera frames for the tests of tracking."""

import cv2
import numpy as np


def make_box(x, y=100.0, width=40.0, height=100.0):
    return [x, y, x + width, y + height]


def render_frame(background, pan=0.0):
    """Return the 640x360 crop of `background` for a camera panned right by `pan` pixels."""
    return cv2.warpAffine(background, np.array([[1, 0, -100.0 - pan], [0, 1, -100.0]]), (640, 360))
