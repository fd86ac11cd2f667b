"""mIoU and its bootstrap intervals."""

import json

import numpy as np
import pytest

from tests.helpers import mask_datasets
from tests.helpers.mask_datasets import write_array
from vda.data.segmentation.label_sets import CITYSCAPES_13, CITYSCAPES_IDS
from vda.errors import UserError
from vda.evaluation.comparison import compare_segmentation_runs
from vda.evaluation.segmentation import evaluate_masks


@pytest.fixture
def cityscapes_pairs(tmp_path):
    """Random labels and predictions, with ignored ids in both and no bicycle in either."""
    rng = np.random.default_rng(0)
    expected = rng.integers(0, 33, (3, 24, 32), np.uint8)
    noise = rng.integers(0, 33, expected.shape, np.uint8)
    actual = np.where(rng.random(expected.shape) < 0.6, expected, noise)
    mask_datasets.write_cityscapes(tmp_path / "labels", "val", expected)
    for index, mask in enumerate(actual):
        write_array(tmp_path / f"output/masks/ulm_000000_{index:06}_leftImg8bit.png", mask)
    (tmp_path / "output/classes.txt").write_text("\n".join(CITYSCAPES_IDS))
    return tmp_path / "labels", tmp_path / "output"


def test_iou_equals_cityscapes_scripts(cityscapes_pairs, run_cli, monkeypatch, tmp_path):
    reference = pytest.importorskip("cityscapesscripts.evaluation.evalPixelLevelSemanticLabeling")
    labels, output = cityscapes_pairs
    options = {"evalInstLevelScore": False, "quiet": True, "exportFile": str(tmp_path / "r.json")}
    for name, value in options.items():
        monkeypatch.setattr(reference.args, name, value)
    expected = reference.evaluateImgLists(
        sorted(map(str, output.rglob("*.png"))),
        sorted(map(str, labels.rglob("*labelIds.png"))),
        reference.args,
    )
    metrics = json.loads(run_cli("evaluate", labels, output, "--json")[1])
    assert metrics["mIoU"] == pytest.approx(100 * expected["averageScoreClasses"], abs=0.006)
    assert len(metrics["classes"]) == 19 and metrics["classes"].pop("bicycle")["IoU"] is None
    for name, values in metrics["classes"].items():
        assert values["IoU"] == pytest.approx(100 * expected["classScores"][name], abs=0.006)


def test_16_classes_also_give_mean_of_13(cityscapes_pairs):
    metrics = evaluate_masks(*cityscapes_pairs, classes=["cityscapes16"])
    ious = [metrics["classes"][name]["IoU"] for name in CITYSCAPES_13 if name != "bicycle"]
    assert metrics["mIoU_13"] == pytest.approx(np.mean(ious), abs=0.01)


def test_classes_match_by_name(tmp_path):
    for name, classes, mask in [
        ("labels", "road\ncar\nsky", [0, 0, 0, 1, 2]),
        ("output", "vehicle\nRoad", [1, 1, 0, 0, 0]),
    ]:
        write_array(tmp_path / name / "masks/a.png", np.uint8([mask]))
        (tmp_path / name / "classes.txt").write_text(classes)
    metrics = evaluate_masks(tmp_path / "labels", tmp_path / "output", {"vehicle": "car"})
    ious = {name: values["IoU"] for name, values in metrics["classes"].items()}
    assert ious == {"road": 66.67, "car": 50}


def test_missing_or_resized_prediction_is_refused(cityscapes_pairs):
    file = next(cityscapes_pairs[1].rglob("*.png"))
    write_array(file, np.zeros((2, 3), np.uint8))
    with pytest.raises(UserError, match=r"is 3x2, but .* is 32x24"):
        evaluate_masks(*cityscapes_pairs)
    file.unlink()
    with pytest.raises(UserError, match="has no mask for"):
        evaluate_masks(*cityscapes_pairs)


def test_gain_interval_is_paired():
    errors = np.random.default_rng(0).integers(10, 60, 20)

    def build_confusions(reduction):
        return np.array([[[[100 - e, e, 0], [e, 100 - e, 0]] for e in errors - reduction]] * 2)

    confusions = {name: build_confusions(reduction) for reduction, name in enumerate("abc")}
    rows = compare_segmentation_runs(confusions, ["x", "y"], baseline="a", oracle="c")
    error = errors.mean()
    assert rows["a"]["mIoU"]["mean"] == pytest.approx(100 * (100 - error) / (100 + error), abs=0.01)
    assert rows["b"]["mIoU"]["low"] < rows["a"]["mIoU"]["high"] and rows["b"]["verdict"] == "helps"
    assert rows["b"]["gap_closed"]["mean"] == pytest.approx(50, abs=1)
