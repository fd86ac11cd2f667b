"""Adding classes to a detector from images without boxes."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from tests.helpers.support import tiny_detector, toy_config
from vda.data.formats import read_labelled
from vda.data.images import write_image
from vda.detection.detectors import load_detector
from vda.detection.methods.crop_features import CropEncoder, read_object_crops
from vda.detection.methods.lsda import add_classes, list_class_images
from vda.detection.train import train
from vda.errors import UserError


def write_images(directory, images):
    directory.mkdir(parents=True)
    for index, image in enumerate(images):
        write_image(directory / f"{index}.png", image)


@pytest.mark.parametrize(("neighbour_count", "neighbour_ids"), [(1, [2]), (5, [2, 1])])
def test_new_class_gets_the_mean_correction_of_its_neighbours(neighbour_count, neighbour_ids):
    detector = tiny_detector("MODEL.ROI_HEADS.FC_DIM", "6")
    generator = np.random.default_rng(0)
    vectors = [generator.normal(mean, size=(20, 6)) for mean in (-2, 1, 2)]
    queries = generator.normal(size=(5, 6))

    def run_heads():
        with torch.no_grad():
            inputs, heads = torch.tensor(queries).float(), detector.roi_heads
            return heads.classifier(inputs).numpy(), heads.deltas(inputs).view(5, -1, 4).numpy()

    old_logits, old_deltas = run_heads()
    neighbours = add_classes(detector, ["cyclist"], vectors, neighbour_count)
    logits, deltas = run_heads()
    assert detector.classes == ("car", "person", "cyclist")
    assert neighbours == {"cyclist": ["person", "car"][:neighbour_count]}
    np.testing.assert_allclose(logits[:, :3], old_logits, atol=1e-6)

    # Bayes' rule: p(new) / p(known) comes from the crops, and p(known) from the detector.
    features = np.vstack(vectors)
    mean, scale = features.mean(0), np.sqrt(features.var(0).sum())
    classifier = LogisticRegression().fit((features - mean) / scale, np.repeat([1, 2, 3], 20))
    log_probabilities = classifier.predict_log_proba((queries - mean) / scale)
    expected = [
        old_logits[:, index] + log_probabilities[:, 2] - log_probabilities[:, index - 1]
        for index in neighbour_ids
    ]
    np.testing.assert_allclose(logits[:, 3], np.mean(expected, 0), atol=5e-3)
    np.testing.assert_allclose(deltas[:, 3], old_deltas[:, neighbour_ids].mean(1), atol=1e-6)


def test_run_saves_and_evaluates_the_new_class(trained_run, toy_data, tmp_path):
    labels = read_labelled(toy_data / "clear/train/labels.json")
    write_images(tmp_path / "person", read_object_crops(labels, labels.classes.index("person"), 20))
    test_file = toy_data / "clear/val/labels.json"
    settings = {
        "MODEL.WEIGHTS": trained_run,
        "DATASETS.CLASSES": "car",  # which drops the model's output for person
        "DATASETS.TEST": test_file,
        "ADAPT.LSDA.IMAGES": tmp_path / "person",
    }
    metrics = train(toy_config(toy_data, tmp_path / "run", settings))
    assert metrics["steps"] == 0
    assert metrics["new_classes"] == {"person": {"images": 20, "neighbours": ["car"]}}
    assert load_detector(tmp_path / "run").classes == ("car", "person")
    class_metrics = metrics["test"][str(test_file)]["classes"]
    assert class_metrics["person"]["AP50"] > 30
    assert class_metrics["car"]["AP50"] > 60

    settings["DATASETS.CLASSES"] = "[car, person]"
    with pytest.raises(UserError, match="already detects 'person'"):
        train(toy_config(toy_data, tmp_path / "other", settings))


def test_subdirectories_are_classes(tmp_path):
    image = np.zeros((4, 4, 3), np.uint8)
    write_images(tmp_path / "bus", [image] * 2)
    write_images(tmp_path / "tram", [image])
    counts = {name: len(files) for name, files in list_class_images(str(tmp_path)).items()}
    assert counts == {"bus": 2, "tram": 1}

    write_image(tmp_path / "stray.png", image)
    with pytest.raises(UserError, match=r"stray\.png has no label"):
        list_class_images(str(tmp_path))
    with pytest.raises(UserError, match="must be a directory"):
        list_class_images(str(tmp_path / "stray.png"))


def test_crop_features_do_not_depend_on_batching(toy_data):
    source, detector = read_labelled(toy_data / "clear/train/labels.json"), tiny_detector()
    crops = list(read_object_crops(source, 0, 12))
    batched = CropEncoder(detector, source, seed=0).encode_crops(crops)
    encoder = CropEncoder(detector, source, seed=0)
    separate = np.vstack([encoder.encode_crops([crop]) for crop in crops])
    assert np.ptp(batched, axis=0).max() > 0.01
    np.testing.assert_allclose(batched, separate, atol=1e-4)
