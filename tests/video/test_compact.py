"""The compact student: its construction, training and export."""

import numpy as np
import pytest

from tests.helpers import reference_models
from tests.helpers.cameras import TEST_FRAMES, read_images
from tests.helpers.zoo import assert_same_boxes
from vda.detection.detect import detect
from vda.detection.detectors import load_detector
from vda.detection.export import export
from vda.detection.pseudo_labels.types import PseudoLabeledFrame
from vda.engine.device import Runtime
from vda.evaluation.average_precision import evaluate
from vda.video.adapt import adapt
from vda.video.compact import build_compact_detector
from vda.video.recipe import Recipe


def build_untrained_student(image, box, precision="auto"):
    frame = PseudoLabeledFrame(1, image, np.array([box], float), np.zeros(1, int), np.ones(1))
    return build_compact_detector(["car"], [frame], Runtime.choose("cpu", precision), precision)


def test_initial_box_deltas_are_positive():
    # On a uniform image all cells are equal, so a non-positive delta would get no gradient at all.
    image = np.full((96, 128, 3), 190, np.uint8)
    detector = build_untrained_student(image, [40, 20, 60, 80])
    with detector.prepare_inference_batch(image) as images:
        assert all((level.deltas[..., :4] > 0).all() for level in detector.encode(images).levels)


@pytest.mark.parametrize(("precision", "pixels"), [("float32", 190_000), ("bfloat16", 300_000)])
def test_input_size_for_small_objects_is_the_hardware_limit(precision, pixels):
    image = np.zeros((720, 1280, 3), np.uint8)
    resize = build_untrained_student(image, [40, 20, 50, 40], precision).preprocessing.resize
    assert resize.min_size * resize.max_size == pytest.approx(pixels, rel=0.01)


def test_compact_model_passes_validation_generalizes_and_exports(
    trained_run, clear_video, video_labels, tmp_path
):
    def compute_car_ap50(model):
        detections = detect(
            model, clear_video, tmp_path / "detections", ["car"], TEST_FRAMES, overwrite=True
        )
        return evaluate(video_labels, detections, classes=["car"], frames=TEST_FRAMES)["AP50"]

    output, options = tmp_path / "compact", {"precision": "float32", "recipe": Recipe(effort=0.25)}
    metrics = adapt(
        trained_run, clear_video, output, ["car"], range(1, 129), compact=True, **options
    )
    detector = load_detector(output, "cpu", "float32")
    assert metrics["adapted"] and detector.classes == ("car",)
    file_names = sorted(path.name for path in (output / "model").iterdir())
    assert file_names == ["model.json", "model.safetensors"]

    image = read_images(clear_video)[150]
    build_untrained_student(image, [40, 20, 60, 40]).save(tmp_path / "untrained")
    assert compute_car_ap50(output) > compute_car_ap50(tmp_path / "untrained") + 50

    image = image.repeat(3, 0).repeat(3, 1)
    [(boxes, labels, scores)] = detector.predict([image])
    exported = export(output, "torchvision", tmp_path / "exported")
    expected = reference_models.torchvision(exported, image)
    assert_same_boxes((boxes, labels + 1, scores), expected, min_match_fraction=0.8)
