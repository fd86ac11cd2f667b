"""The search for an adaptation without training."""

import numpy as np
import pytest

from tests.helpers.cameras import (
    DISTANT_BOX,
    STATIC_BOX,
    compute_model_ap50,
    make_prediction,
    read_images,
    save_video,
)
from vda.detection.detectors import load_detector
from vda.detection.pseudo_labels.flip_consistency import compute_flip_consistency
from vda.detection.pseudo_labels.tta import scale_input_size
from vda.engine.acceleration.layers import freeze_norms
from vda.video.compute_budget import run_to_completion
from vda.video.input_adaptation import IDENTITY
from vda.video.input_search import InputSearch
from vda.video.recipe import PLAIN, Recipe


def search(detector, images, budget=1000, recipe=None):
    return run_to_completion(InputSearch(detector, images, 0.01, budget, recipe or Recipe()).run())


def test_flip_consistency_rewards_matches_and_penalizes_the_rest():
    both = make_prediction((STATIC_BOX, 1.0), (DISTANT_BOX, 1.0))
    one = make_prediction((STATIC_BOX, 1.0))
    assert compute_flip_consistency([(both, both)]) == pytest.approx(2)
    assert compute_flip_consistency([(both, one)]) == pytest.approx(1 * 1 / 1.5)
    assert compute_flip_consistency([(both, both), (one, make_prediction())]) == pytest.approx(
        1 * 2 / 2.5
    )


def test_search_restores_an_inverted_camera(trained_run, clear_video, video_labels, tmp_path):
    images = [255 - image for image in read_images(clear_video)]
    detector, video = load_detector(trained_run), save_video(tmp_path / "inverted.mp4", images)
    adaptation = next(iter(search(detector, images[:128:16])))
    adaptation.apply(detector, images).save(tmp_path / "model")
    assert adaptation.contrast.gain < 0
    before, after = (
        compute_model_ap50(model, video, video_labels, tmp_path / "rows")
        for model in (trained_run, tmp_path / "model")
    )
    assert after > before + 20


def test_search_finds_the_scale_of_a_model_with_a_wrong_input_size(trained_run, clear_video):
    detector = scale_input_size(load_detector(trained_run), 0.35)
    assert next(iter(search(detector, read_images(clear_video)[:128:16]))).scale >= 2


def test_search_respects_budget_and_recipe_and_leaves_the_detector_unchanged(
    trained_run, hazy_video
):
    detector, images = load_detector(trained_run), read_images(hazy_video)[:128:32]
    freeze_norms(detector)  # as in a pretrained backbone
    [expected] = detector.predict(images[:1])
    assert list(search(detector, images, budget=0)) == [IDENTITY]
    assert list(search(detector, images, recipe=PLAIN)) == [IDENTITY]
    assert any(adaptation.norm_momentum for adaptation in search(detector, images))
    np.testing.assert_array_equal(next(detector.predict(images[:1])).scores, expected.scores)


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ({"inverted": 0.012}, "inverted"),
        ({"plain": 0.01, "inverted": 0.015}, "plain"),
        ({"plain": 4.0, "inverted": 6.0}, "inverted"),
        ({"plain": 0.3, "size x0.7": 17.0}, "plain"),
        ({"plain": 0.3, "size x0.7": 0.9}, "size x0.7"),
    ],
)
def test_search_distrusts_scores_that_suggest_false_positives(
    untrained_model, scores, expected, monkeypatch
):
    def look_up_score(input_search, candidate):
        input_search._scores[candidate] = scores.get(str(candidate), 0.0)
        yield 0

    monkeypatch.setattr(InputSearch, "_evaluate", look_up_score)
    image = np.zeros((128, 256, 3), np.uint8)
    image[:, 128:] = 255
    assert str(next(iter(search(load_detector(untrained_model), [image])))) == expected
