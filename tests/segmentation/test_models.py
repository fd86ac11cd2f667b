"""Segmentation models: saving, exporting, and `vda segment`."""

import json

import cv2
import numpy as np
import pytest
import torch
import transformers

import vda
from tests.helpers.mask_datasets import write_shapes
from vda.data.frames import write_video
from vda.engine.device import Runtime
from vda.errors import UserError
from vda.segmentation.models import feature_cache, load_segmenter, open_segmenter, upsampling
from vda.segmentation.models.backbones import create_backbone
from vda.segmentation.models.decoder import BackboneSegmenter, DecoderOptions
from vda.segmentation.train import train

IMAGE = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)


@pytest.fixture(scope="module")
def segformer(tmp_path_factory):
    directory = tmp_path_factory.mktemp("segformer")
    config = transformers.SegformerConfig(
        depths=[1] * 4,
        hidden_sizes=[8] * 4,
        num_attention_heads=[1] * 4,
        decoder_hidden_size=8,
        id2label={0: "car", 1: "tree", 2: "sky"},
    )
    transformers.SegformerForSemanticSegmentation(config).save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text('{"size": {"height": 64, "width": 64}}')
    return directory


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_timm_model_round_trips(name, tmp_path):
    model = BackboneSegmenter(create_backbone(name, False), ["a", "b"], DecoderOptions()).eval()
    model.set_image_size(64, None)
    model.save(tmp_path / "model")
    logits = load_segmenter(tmp_path).predict_logits(IMAGE)
    assert logits.shape == (2, 16, 24)
    torch.testing.assert_close(logits, model.predict_logits(IMAGE))


def test_dinov2_features_equal_stock_model_tile_by_tile(tiny_dino):
    pixels = torch.randn(1, 3, 28, 14 * 38)
    with torch.no_grad():
        [features] = create_backbone(str(tiny_dino), True).eval()(pixels)
        stock_model = transformers.AutoModel.from_pretrained(tiny_dino)
        expected = stock_model(pixels[..., 14 * 19 :]).last_hidden_state[:, 1:]
    torch.testing.assert_close(features[:, -16:, :, 19:].flatten(2).mT, expected, atol=1e-3, rtol=0)


def test_feature_cache_encodes_once_and_survives_damage(segmentation_run, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model, runtime = load_segmenter(segmentation_run, "cpu"), Runtime.choose("cpu", "float32")
    images, calls = torch.from_numpy(IMAGE[None, :28, :28].copy()), []
    model.backbone.register_forward_hook(lambda *_: calls.append(1))

    def encode():
        return feature_cache.FeatureCache(model, runtime)(images)[0]

    assert torch.equal(encode(), encode()) and len(calls) == 1
    [file] = tmp_path.rglob("*.safetensors")
    file.write_bytes(b"damaged")
    expected = encode()
    model.backbone.model.embeddings.position_embeddings.normal_()
    assert not torch.allclose(encode(), expected) and len(calls) == 3
    monkeypatch.setattr(feature_cache, "MAX_CACHE_BYTES", file.stat().st_size)
    encode()
    assert not file.exists() and len(calls) == 3


@pytest.mark.parametrize(("height", "width"), [(61, 83), (12, 15), (5, 40), (1, 1)])
def test_labels_equal_argmax_of_interpolated_scores(height, width, monkeypatch):
    scores = torch.randn(7, 12, 15)
    scores[3, :6, :9] += 9  # a region without boundaries
    expected = torch.nn.functional.interpolate(scores[None], (height, width), mode="bilinear")
    monkeypatch.setattr(upsampling, "MAX_INTERPOLATED_VALUES", 7 * 99)
    labels = upsampling.convert_to_labels(scores, width, height)
    assert np.array_equal(labels, expected[0].argmax(0))


def test_transformers_classes_keep_their_weights_by_name(segformer):
    model = open_segmenter(segformer).eval()
    expected = model.predict_logits(IMAGE)
    model.set_classes(["Sky", "road", "car"])
    actual = model.predict_logits(IMAGE)
    torch.testing.assert_close(actual[[0, 2]], expected[[2, 0]])
    assert not torch.allclose(actual[1], expected[1])


def test_transformers_model_trains_and_exports(segformer, make_config, run_cli, tmp_path):
    settings = {"MODEL.WEIGHTS": segformer, "MODEL.BACKBONE.LR_MULTIPLIER": 1, "INPUT.CROP": 64}
    train(make_config(tmp_path / "run", settings | {"ADAPT.SELF_TRAINING": "{}"}))
    arguments = "export", tmp_path / "run", "--format", "transformers", "--output", tmp_path / "hf"
    assert run_cli(*arguments)[0] == 0
    stock_model = transformers.AutoModelForSemanticSegmentation.from_pretrained(tmp_path / "hf")
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "hf")
    assert stock_model.config.id2label == {0: "sky", 1: "road", 2: "car"}
    image = IMAGE[:, :64]
    expected = stock_model(**processor(image, return_tensors="pt")).logits[0]
    actual = load_segmenter(tmp_path / "run", "cpu", "float32").predict_logits(image)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_segment_and_evaluate_reproduce_the_runs_miou(segmentation_run, shapes, run_cli, tmp_path):
    arguments = "segment", segmentation_run, shapes / "test/images", "--output", tmp_path
    assert run_cli(*arguments, "--overlays")[0] == 0
    assert (tmp_path / "classes.txt").read_text() == "sky\nroad\ncar\n"
    assert cv2.imread(tmp_path / "masks/0.png", cv2.IMREAD_UNCHANGED).shape == (56, 70)
    [expected] = json.loads((segmentation_run / "metrics.json").read_text())["test"].values()
    assert expected["mIoU"] > 75
    actual = vda.evaluate_masks(shapes / "test", tmp_path)["mIoU"]
    assert actual == pytest.approx(expected["mIoU"], abs=0.3)
    assert "--overwrite" in run_cli(*arguments)[0]
    assert run_cli(*arguments, "--overwrite", "--frames", "2:2")[0] == 0
    assert [file.name for file in tmp_path.glob("*/*")] == ["1.png"]


def test_segment_names_video_frames_by_number(segmentation_run, tmp_path):
    write_video(tmp_path / "a.mp4", [IMAGE] * 6, (96, 64), 5)
    masks = vda.segment(segmentation_run, tmp_path / "a.mp4", tmp_path / "out", range(2, 99, 3))
    assert sorted(file.name for file in masks.iterdir()) == ["000002.png", "000005.png"]


def test_segment_keeps_repeated_stems_apart_and_spares_labels(segmentation_run, tmp_path):
    for seed, name in enumerate("ab"):
        root = write_shapes(tmp_path / name, 1, seed)
        for kind in "images", "masks":
            (tmp_path / "data" / kind / name).mkdir(parents=True)
            (root / kind / "0.png").rename(tmp_path / "data" / kind / name / "0.png")
    (root / "classes.txt").rename(tmp_path / "data/classes.txt")
    vda.segment(segmentation_run, tmp_path / "data/images", tmp_path / "out")
    assert vda.evaluate_masks(tmp_path / "data", tmp_path / "out")["mIoU"] > 75
    with pytest.raises(UserError, match="no record of writing it"):
        vda.segment(segmentation_run, tmp_path / "data/images", tmp_path / "data", overwrite=True)


def test_onnx_export_segments_other_sizes(segmentation_run, shapes, run_cli, tmp_path):
    file = tmp_path / "model.onnx"
    assert run_cli("export", segmentation_run, "--format", "onnx", "--output", file)[0] == 0
    image = cv2.resize(cv2.imread(shapes / "test/images/0.png"), (140, 112))
    cv2.imwrite(tmp_path / "large.png", image)
    masks = [
        cv2.imread(vda.segment(model, tmp_path / "large.png", tmp_path / name) / "large.png")
        for name, model in (("onnx", file), ("torch", segmentation_run))
    ]
    assert len(np.unique(masks[0])) == 3 and (masks[0] == masks[1]).mean() > 0.995


def test_wrong_kind_of_model_is_explained(segmentation_run, tiny_dino):
    with pytest.raises(UserError, match="Use vda segment"):
        vda.load_detector(segmentation_run)
    with pytest.raises(UserError, match="no semantic-segmentation model of the type dinov2"):
        vda.load_segmenter(tiny_dino)
