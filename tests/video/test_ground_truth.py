"""Matching `--labels` to the frames of a camera run."""

import numpy as np
import pytest

from tests.helpers.cameras import save_dark_box_labels, save_dark_box_video
from vda.data.frames import ALL_FRAMES, open_source
from vda.detection.predictor import Prediction
from vda.errors import UserError
from vda.video.adapt import adapt
from vda.video.ground_truth import GroundTruthScorer
from vda.video.stream import stream


@pytest.mark.parametrize(("command", "scored_count"), [(adapt, 3), (stream, 6)])
def test_labels_match_images_by_file_name(
    stub_model, image_directory, tmp_path, command, scored_count
):
    labels = save_dark_box_labels(tmp_path, range(2, 13, 2))
    metrics = command(stub_model, image_directory, tmp_path / "out", labels=labels)
    results, has_candidate = metrics["labelled"], bool(metrics.get("candidates"))
    scores = results["original"] or results["adapted"]
    assert (scores["AP"], scores["images"]) == (100, scored_count)
    report = (tmp_path / "out/report.html").read_text()
    assert f"labels on {scored_count} frames" in report
    # Without a candidate, adapt shows only the original's detections.
    assert ("Where the models differ most" in report) == (command is stream or has_candidate)


def test_labels_match_video_frames_by_number_or_are_rejected(tmp_path):
    source = open_source(save_dark_box_video(tmp_path / "video.mp4"))
    frame_numbers = np.arange(1, 12)
    boxes = [[2 * number, 10, 2 * number + 8, 30] for number in frame_numbers]
    detections = Prediction.from_lists(boxes, [0] * 11, [0.9] * 11)
    for labelled_frames in range(1, 12), [5, 10]:
        scorer = GroundTruthScorer(save_dark_box_labels(tmp_path, labelled_frames), source, ["car"])
        assert scorer.compute_ap(ALL_FRAMES, frame_numbers, detections, ["car"])["AP"] == 100
    with pytest.raises(UserError, match="cannot tell which frames"):
        GroundTruthScorer(save_dark_box_labels(tmp_path, [5, 10, 15]), source, ["car"])
    with pytest.raises(UserError, match="with --classes"):
        GroundTruthScorer(tmp_path / "labels.json", source, ["car", "bus"])
