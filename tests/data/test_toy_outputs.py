"""The files that `vda data generate` writes."""

import cv2
import numpy as np

from vda.data.formats import read_labelled
from vda.data.frames import parse_frame_range, read_frames
from vda.data.images import read_image


def test_video_tracks_images_and_labels_agree(toy_data):
    directory = toy_data / "night/val"
    dataset = read_labelled(directory / "labels.json")
    rows = np.loadtxt(directory / "gt.txt", delimiter=",")
    corners = rows[:, 2:4] - 1
    np.testing.assert_array_equal(np.hstack([corners, corners + rows[:, 4:6]]), dataset.boxes)
    for track in np.unique(rows[:, 1]):
        assert (np.diff(rows[rows[:, 1] == track, 0]) == 1).all()
    frames = dict(read_frames(toy_data / "clear/val/video.mp4", parse_frame_range("2:12:5")))
    assert list(frames) == [2, 7, 12]
    assert cv2.PSNR(frames[7], read_image(toy_data / "clear/val/images/000007.jpg")) > 28
