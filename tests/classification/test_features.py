"""The cache of backbone features."""

import os
from unittest import mock

import numpy as np
import torch

from tests.helpers.layouts import write_image
from vda.classification.deep import network
from vda.classification.features import extract_backbone_features
from vda.data.samples import read_samples


def test_cache_key_covers_image_content_and_weights(tmp_path, monkeypatch):
    backbone = network.Backbone("digits", 16, pretrained=False)
    run_in_batches = mock.Mock(wraps=network.run_in_batches)
    monkeypatch.setattr(network, "Backbone", lambda *_, **__: backbone)
    monkeypatch.setattr(network, "run_in_batches", run_in_batches)
    first_path, second_path = tmp_path / "images/0.bmp", tmp_path / "images/1.bmp"
    write_image(first_path, np.full((16, 16, 3), 0, np.uint8))
    write_image(second_path, np.full((16, 16, 3), 20, np.uint8))

    def extract_and_count_misses():
        extract_backbone_features(read_samples(tmp_path / "images"), "digits", 16, "cpu")
        return run_in_batches.call_count

    assert extract_and_count_misses() == 1
    assert extract_and_count_misses() == 1

    # Change the pixels, but neither the file's size nor its modification time.
    file_stat = first_path.stat()
    first_path.write_bytes(second_path.read_bytes())
    os.utime(first_path, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))
    assert extract_and_count_misses() == 2

    torch.nn.init.zeros_(next(backbone.parameters()))
    assert extract_and_count_misses() == 3

    weights_path = tmp_path / "model.safetensors"
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: str(weights_path))
    for content, expected in (b"old", 4), (b"old", 4), (b"new", 5):
        weights_path.write_bytes(content)
        assert extract_and_count_misses() == expected
