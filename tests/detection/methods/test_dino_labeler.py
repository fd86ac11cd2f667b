"""The DINO labeller of self-training: its source windows, detection head and feature cache."""

import shutil

import numpy as np
import pytest
import torch

from vda.core.boxes import compute_iou_matrix
from vda.data.dataset import DatasetBuilder
from vda.data.formats import read_labelled
from vda.data.images import write_image
from vda.data.resize import Resize
from vda.detection.pseudo_labels.labelers import dino_features, dino_windows
from vda.detection.pseudo_labels.labelers.dino import predict_with_dino_labeler
from vda.detection.pseudo_labels.labelers.dino_head import train_dino_head
from vda.engine.device import Runtime


def make_patch_sample(rng):
    """Return noise features with one 4x3 object, whose label is the channel that it raises."""
    patches = rng.normal(0, 0.1, (8, 10, 4)).astype(np.float16)
    x, y = rng.integers(4, size=2)
    label = rng.integers(2)
    patches[y : y + 3, x : x + 4, label] += 2
    return patches, np.array([[x, y, x + 4.0, y + 3]]), np.array([label])


def test_head_learns_boxes_and_labels_from_patch_features():
    rng = np.random.default_rng(0)
    samples = [make_patch_sample(rng) for _ in range(30)]
    head = train_dino_head(samples, 2, 50, Runtime.choose("cpu", "float32"), 0)
    for _ in range(5):
        patches, boxes, labels = make_patch_sample(rng)
        detections = head.detect(torch.from_numpy(patches))
        assert detections.labels[0, 0] == labels
        assert compute_iou_matrix(detections.boxes[0, :1].numpy(), boxes) > 0.5


def test_interrupted_extraction_reuses_cache(tiny_dino, tmp_path, monkeypatch):
    runtime, requested_indices = Runtime.choose("cpu", "float32"), []
    images = np.random.default_rng(0).integers(256, size=(5, 28, 42, 3), dtype=np.uint8)

    def extract_features(get_image, cache_name):
        return dino_features.extract_patch_features(
            str(tiny_dino), get_image, 5, "digest", runtime, tmp_path / cache_name
        )

    def interrupt_fifth_call(index):
        requested_indices.append(index)
        if len(requested_indices) == 5:
            raise KeyboardInterrupt
        return images[index]

    monkeypatch.setattr(dino_features, "IMAGES_PER_FILE", 2)
    monkeypatch.setattr(dino_features, "PCA_IMAGE_COUNT", 1)
    expected = extract_features(images.__getitem__, "uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        extract_features(interrupt_fifth_call, "interrupted")
    actual = extract_features(interrupt_fifth_call, "interrupted")
    assert torch.equal(torch.stack(actual), torch.stack(expected))
    assert requested_indices[5:] == [4]


def test_feature_cache_depends_on_image_content_and_size_but_not_paths(
    tiny_dino, toy_data, tmp_path
):
    def count_caches_after(source_directory, target_directory, min_size=32):
        source, target = (
            read_labelled(directory / "labels.json").subsample(2)
            for directory in (source_directory, target_directory)
        )
        runtime, resize = Runtime.choose("cpu", "float32"), Resize(min_size=min_size)
        predict_with_dino_labeler(str(tiny_dino), source, target, resize, 1, 0, runtime, tmp_path)
        return len(list(tmp_path.glob("patches-*")))

    clear, fog = toy_data / "clear/train", toy_data / "fog/train"
    assert count_caches_after(clear, fog) == 1
    assert count_caches_after(clear, shutil.copytree(fog, tmp_path / "moved")) == 1
    assert count_caches_after(clear, clear) == 2
    assert count_caches_after(fog, fog) == 3
    assert count_caches_after(clear, fog, min_size=48) == 4


def test_batched_tiles_equal_tiles_encoded_alone(tiny_dino, monkeypatch):
    monkeypatch.setattr(dino_features, "MAX_TILE_SIDE", 2)
    backbone = dino_features.load_backbone(str(tiny_dino))
    images = np.random.default_rng(0).integers(256, size=(2, 56, 84, 3), dtype=np.uint8)
    _, features, tile_features = dino_features.encode_images(
        backbone, [*images, images[1, 28:, 56:]]
    )
    assert features.shape[:2] == (4, 6)
    torch.testing.assert_close(features[2:, 4:], tile_features, atol=1e-4, rtol=0)


def test_windows_are_whole_patches_around_objects_of_every_class(tmp_path, monkeypatch):
    monkeypatch.setattr(dino_windows, "PASTE_PROBABILITY", 0)
    monkeypatch.setattr(dino_windows, "RESTYLE_PROBABILITY", 0)
    builder = DatasetBuilder("source")
    for index, name in enumerate(["frequent"] * 9 + ["rare"]):
        image = np.zeros((301, 903, 3), np.uint8)
        image[100:140, 80 * index : 80 * index + 60] = 255
        write_image(tmp_path / f"{index}.png", image)
        builder.add_image(tmp_path / f"{index}.png", (903, 301))
        builder.add_box(index, name, (80 * index, 100, 80 * index + 60, 140))
    source = builder.build()
    windows = list(map(dino_windows.SourceWindows(source, source), range(40)))
    for image, [box], _ in windows:
        rows, columns = np.nonzero(image[..., 0] > 127)
        extent = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
        assert extent == pytest.approx(box, abs=1.5)
        assert not (np.array(image.shape[:2]) % dino_features.PATCH_SIZE).any()
    assert sum(labels[0] for _, _, labels in windows) in range(13, 28)
