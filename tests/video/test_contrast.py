"""Contrast normalization, folded into a model's preprocessing."""

import numpy as np
import pytest
import torch

from tests.helpers import reference_models
from tests.helpers.cameras import FRAMES, SCENE, add_haze
from tests.helpers.support import tiny_detector
from tests.helpers.zoo import assert_same_boxes, get_output_ids, make_noise_image
from vda.data.batches import batch_images
from vda.detection.detectors import load_detector
from vda.video.contrast import EXPOSED_MEAN, ContrastNormalization
from vda.video.input_adaptation import InputAdaptation


@pytest.mark.parametrize("bgr", [False, True])
def test_folded_preprocessing_equals_normalizing_the_image(bgr):
    image = SCENE // 4 + np.array([150, 170, 190], np.uint8)
    contrast, detector = ContrastNormalization.from_images([image]), tiny_detector()
    assert contrast(image).std() > 20
    assert not ContrastNormalization.from_images([FRAMES[0].picture])

    def preprocess_image(image):
        return detector.normalize_images(batch_images([torch.tensor(image).permute(2, 0, 1) / 255]))

    detector.preprocessing = detector.preprocessing.model_copy(update={"bgr": bgr})
    expected = preprocess_image(contrast(image))
    detector.preprocessing = contrast.fold_into_preprocessing(detector.preprocessing)
    torch.testing.assert_close(preprocess_image(image), expected, atol=0.011, rtol=0)


def test_inversion_negates_and_exposure_keeps_black():
    np.testing.assert_array_equal(ContrastNormalization().invert()(SCENE), 255 - SCENE)
    exposure = ContrastNormalization.from_exposure([SCENE // 8])
    assert exposure(SCENE // 8).mean() == pytest.approx(EXPOSED_MEAN, abs=1)
    assert not exposure(0 * SCENE).any() and not ContrastNormalization.from_exposure([SCENE])


@pytest.mark.parametrize("name", ["detr", "rt_detr", "detectron2-fpn"])
def test_input_adaptation_is_saved_and_exported(zoo, name, tmp_path):
    image = add_haze(make_noise_image())
    contrast = ContrastNormalization.from_images([image]).invert()
    adaptation = InputAdaptation(scale=1.4, contrast=contrast, norm_momentum=0.25)
    adaptation.apply(zoo(name).load(), [image]).save(tmp_path / "saved")
    detector = load_detector(tmp_path / "saved", "cpu", "float32")
    assert detector.preprocessing.std[0] < 0
    detector.export(tmp_path, tmp_path)
    [(boxes, labels, scores)] = detector.predict([image])
    expected = getattr(reference_models, detector.framework)(tmp_path, image)
    assert_same_boxes((boxes, get_output_ids(detector, labels), scores), expected, 0.05, 1e-3)
