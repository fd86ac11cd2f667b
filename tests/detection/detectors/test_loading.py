"""Loading third-party configs and checkpoints, and rejecting invalid ones."""

import argparse
import http.server
import json
import pickle
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save_file

from tests.helpers import reference_models
from tests.helpers.support import random_batch, same_weights, toy_config
from tests.helpers.zoo import CLASSES, assert_same_boxes, get_output_ids, make_noise_image
from vda.data.frames import read_frames
from vda.data.resize import Resize
from vda.detection.detect import detect
from vda.detection.detectors import load_detector
from vda.detection.detectors.weights import extract_state_dict, read_checkpoint
from vda.detection.training.build import build_detector
from vda.errors import UserError

image_sides = st.integers(8, 3000)
WEIGHTS = {"backbone.weight": torch.arange(4.0), "head.bias": torch.ones(2)}


def add_prefix(prefix, weights=WEIGHTS):
    return {prefix + key: value for key, value in weights.items()}


STUDENT_WEIGHTS = {key: value + 1 for key, value in WEIGHTS.items()}
CHECKPOINTS = {
    "bare": WEIGHTS,
    "DDP": add_prefix("module."),
    "Lightning": {"state_dict": add_prefix("model."), "epoch": 3},
    "torchvision": {"model": WEIGHTS, "args": argparse.Namespace(lr=1), "ap": np.float64(0.5)},
    "ALDI": {"model": STUDENT_WEIGHTS, "ema": add_prefix("model.")},
    "Adaptive Teacher": {
        "model": add_prefix("modelStudent.", STUDENT_WEIGHTS) | add_prefix("modelTeacher.")
    },
}


@pytest.mark.parametrize("trainer", CHECKPOINTS)
def test_state_dict_is_extracted_from_trainer_checkpoint(trainer, tmp_path):
    torch.save(CHECKPOINTS[trainer], tmp_path / "last.pth")
    assert same_weights(extract_state_dict(read_checkpoint(tmp_path / "last.pth")), WEIGHTS)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_pickled_arrays_and_safetensors_are_read(protocol, tmp_path):
    arrays = {key: value.numpy() for key, value in WEIGHTS.items()}
    (tmp_path / "A.PKL").write_bytes(pickle.dumps({"model": arrays}, protocol))
    save_file(WEIGHTS, tmp_path / "a.safetensors")
    for name in "A.PKL", "a.safetensors":
        assert same_weights(extract_state_dict(read_checkpoint(tmp_path / name)), WEIGHTS)


@pytest.mark.parametrize("name", ["weights.pkl", "weights.pth"])
def test_pickle_that_executes_code_is_rejected(name, tmp_path):
    class CreatesFileOnLoad:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    with (tmp_path / name).open("wb") as file:
        (pickle.dump if name.endswith("pkl") else torch.save)({"model": CreatesFileOnLoad()}, file)
    with pytest.raises(UserError, match=f"{name}: refused, because loading it would run code"):
        load_detector("torchvision:fcos_resnet50_fpn", weights=tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["a.pkl", "a.pth", "a.safetensors"])
@pytest.mark.parametrize(
    "content",
    [b"", b"<html>Not detections</html>", pickle.dumps(WEIGHTS)[:40]],
    ids=["empty", "html", "truncated"],  # a pickle's bytes differ between workers
)
def test_corrupt_weights_error_names_file(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}: not a weights file"):
        read_checkpoint(tmp_path / name)


def test_state_dict_requires_matching_architecture_and_class_names(zoo, toy_data, tmp_path):
    zoo_model = zoo("torchvision-rcnn")
    with pytest.raises(UserError, match="holds only weights"):
        load_detector(zoo_model.weights)
    with pytest.raises(UserError, match="not the weights of a fcos"):
        load_detector("torchvision:fcos_resnet50_fpn", weights=zoo_model.weights)
    with pytest.raises(UserError, match="has 3 classes, but 2 names"):
        load_detector(zoo_model.model, weights=zoo_model.weights, class_names=["a", "b"])
    assert load_detector(zoo_model.model, weights=zoo_model.weights).classes == (
        "LABEL_1",
        "LABEL_2",
        "LABEL_3",
    )
    config = toy_config(toy_data, tmp_path, zoo_model.settings | {"MODEL.CLASS_NAMES": "[]"})
    with pytest.raises(UserError, match=r"List all 3 in MODEL\.CLASS_NAMES"):
        build_detector(config, ["car"])


def test_training_on_same_classes_preserves_output_ids(zoo, toy_data, tmp_path):
    config = toy_config(toy_data, tmp_path, zoo("torchvision-rcnn").settings)
    detector = build_detector(config, sorted(CLASSES))
    assert detector.classes == tuple(sorted(CLASSES)) and detector.outputs.names == (None, *CLASSES)


def test_missing_detectron2_error_explains_installation(monkeypatch):
    for module in [name for name in sys.modules if "detectron2" in name]:
        monkeypatch.delitem(sys.modules, module)
    monkeypatch.setitem(sys.modules, "detectron2", None)
    with pytest.raises(UserError, match="conda-forge detectron2"):
        load_detector("COCO-Detection/faster_rcnn_R_50_FPN_3x")


@given(
    width=image_sides,
    height=image_sides,
    min_size=st.integers(32, 900),
    size_margin=st.integers(0, 900),
)
def test_output_size_matches_transformers(width, height, min_size, size_margin):
    from transformers.image_transforms import get_size_with_aspect_ratio
    from transformers.image_utils import get_image_size_for_max_height_width
    from transformers.models.yolos.image_processing_yolos import get_size_with_aspect_ratio_yolos

    for rule, reference, min_side in (
        ("transformers", get_size_with_aspect_ratio, 1),
        ("yolos", get_size_with_aspect_ratio_yolos, 16),
        ("fit", get_image_size_for_max_height_width, 1),
    ):
        resize = Resize(min_size=min_size, max_size=min_size + size_margin, rule=rule)
        expected = reference((height, width), min_size, min_size + size_margin)[::-1]
        assert resize.compute_output_size(width, height) == tuple(
            max(min_side, side) for side in expected
        )


def test_pretrained_detr_keeps_coco_ids_and_matches_transformers(shared_data, tmp_path):
    name, video = "facebook/detr-resnet-50", shared_data / "cameras/kitti-0000/video.mp4"
    [(_, image)] = read_frames(video, range(100, 101))
    detector = load_detector(name, "cpu", "float32")
    [(boxes, labels, scores)] = detector.predict([image])
    assert get_output_ids(detector, [detector.classes.index("car")]) == [3]
    assert "car" in {detector.classes[label] for label in labels[scores > 0.9]}
    keep_mask = scores > 0.3
    actual = boxes[keep_mask], get_output_ids(detector, labels[keep_mask]), scores[keep_mask]
    reference = [np.asarray(field) for field in reference_models.transformers(name, image)]
    expected = [field[reference[2] > 0.3] for field in reference]
    assert_same_boxes(
        actual, expected, box_tolerance=0.05, score_tolerance=1e-3, min_match_fraction=1
    )


def test_processor_with_pad_size_gives_boxes_in_image_coordinates(zoo, tmp_path):
    """transformers trains such a model on boxes that are normalized by the padded size."""
    import transformers

    zoo("detr").build_reference().save_pretrained(tmp_path)
    size, pad_size = {"max_height": 128, "max_width": 128}, {"height": 128, "width": 128}
    transformers.DetrImageProcessor(size=size, pad_size=pad_size).save_pretrained(tmp_path)
    image = make_noise_image(100, 200)
    [prediction] = load_detector(tmp_path, "cpu", "float32").predict([image])
    boxes, labels, scores = reference_models.transformers(tmp_path, image)
    assert_same_boxes(prediction, (boxes * torch.tensor([1, 2, 1, 2]), labels, scores))


def test_invalid_transformers_directory_is_rejected(zoo, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    with pytest.raises(UserError, match=r"is a bert model\. vda supports detr"):
        load_detector(tmp_path)
    model = zoo("detr").build_reference()
    model.model.save_pretrained(tmp_path)  # without its heads
    processor = Path(zoo("detr").model, "preprocessor_config.json")
    (tmp_path / processor.name).write_text("{")
    with pytest.raises(UserError, match=r"preprocessor_config\.json: cannot load the image proc"):
        load_detector(tmp_path)
    (tmp_path / processor.name).write_bytes(processor.read_bytes())
    with pytest.raises(UserError, match="its weights lack 8 tensors"):
        load_detector(tmp_path)


class TestDetectron2:
    @pytest.fixture
    def zoo_model(self, zoo):
        return zoo("detectron2-fpn")

    def write_config(self, zoo_model, directory, text):
        (directory / "custom.yaml").write_text(f"_BASE_: {zoo_model.model}\n{text}")
        return directory / "custom.yaml"

    @given(
        width=image_sides,
        height=image_sides,
        min_size=st.integers(200, 900),
        size_margin=st.integers(0, 900),
    )
    def test_output_size_matches_detectron2(self, width, height, min_size, size_margin):
        transforms = pytest.importorskip("detectron2.data.transforms")
        resize = Resize(min_size=min_size, max_size=min_size + size_margin, rule="detectron2")
        expected = transforms.ResizeShortestEdge.get_output_shape(
            height, width, min_size, min_size + size_margin
        )
        assert resize.compute_output_size(width, height) == expected[::-1]

    def test_zoo_configs_are_parsed_as_in_detectron2(self, zoo_model):
        from detectron2.config import get_cfg

        from vda.detection.detectors.detectron2.config import (
            ZOO_DIRECTORY,
            get_changed_settings,
            read_config,
        )

        files = [
            *ZOO_DIRECTORY.glob("*/faster_rcnn*.yaml"),
            *ZOO_DIRECTORY.glob("COCO*/retinanet*.yaml"),
        ]
        assert len(files) > 10
        for file in files:
            expected = get_cfg()
            expected.merge_from_file(str(file))
            expected.MODEL.DEVICE = "cpu"
            actual_settings = get_changed_settings(read_config(file), include_unknown_keys=True)
            assert actual_settings == get_changed_settings(expected, include_unknown_keys=True)

    def test_zoo_name_downloads_checkpoint_and_resolves_class_names(
        self, zoo_model, tmp_path, monkeypatch
    ):
        from detectron2 import model_zoo, modeling

        config = model_zoo.get_config("COCO-Detection/retinanet_R_50_FPN_1x.yaml")
        config.MODEL.DEVICE = "cpu"
        weights = modeling.build_model(config).state_dict()
        arrays = {key: value.numpy() for key, value in weights.items()}
        (tmp_path / "zoo.pkl").write_bytes(pickle.dumps({"model": arrays, "__author__": "zoo"}))
        handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
        with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
            threading.Thread(target=server.handle_request, daemon=True).start()
            url = f"http://127.0.0.1:{server.server_port}/zoo.pkl"
            monkeypatch.setattr(model_zoo, "get_checkpoint_url", lambda _: url)
            monkeypatch.setenv("FVCORE_CACHE", str(tmp_path / "cache"))
            detector = load_detector("COCO-Detection/retinanet_R_50_FPN_1x", "cpu")
        assert detector.classes[:3] == ("person", "bicycle", "car")
        assert same_weights(detector.get_framework_state_dict(), weights)

    def test_aldi_and_adaptive_teacher_configs_are_accepted(self, zoo_model, tmp_path):
        text = (
            "MODEL:\n  META_ARCHITECTURE: DAobjTwoStagePseudoLabGeneralizedRCNN\n"
            "  PROPOSAL_GENERATOR: {NAME: PseudoLabRPN}\n"
            "  ROI_HEADS: {NUM_CLASSES: 80, SCORE_THRESH_TEST: 0.9}\n"
            "DOMAIN_ADAPT: {TEACHER: {ENABLED: True}}\nDATASETS: {UNLABELED: [foggy]}\n"
        )
        file = detect(
            self.write_config(zoo_model, tmp_path, text),
            self.write_image(tmp_path),
            tmp_path / "out",
        )
        detections = json.loads(file.read_text())
        assert len(detections["categories"]) == 3
        assert min(annotation["score"] for annotation in detections["annotations"]) < 0.9

    def write_image(self, directory):
        Image.fromarray(make_noise_image()).save(directory / "image.png")
        return directory / "image.png"

    def test_run_directory_loads_model_final(self, zoo, tmp_path):
        zoo_model = zoo("detectron2-c4")
        (tmp_path / "config.yaml").write_bytes(Path(zoo_model.model).read_bytes())
        weights = {
            key: value + 1 for key, value in zoo_model.build_reference().state_dict().items()
        }
        torch.save({"model": weights}, tmp_path / "model_final.pth")
        assert same_weights(load_detector(tmp_path, "cpu").get_framework_state_dict(), weights)

    @pytest.mark.parametrize(
        ("text", "message"),
        [
            ("MODEL: {RESNETS: {DEPTH: 101}}", "lacks .* of its tensors"),
            ("MODEL: {FPN: {OUT_CHANNELS: 8}}", "size mismatch for backbone.fpn"),
            ("MODEL: {ROI_BOX_HEAD: {NUM_FC: 1}}", "unexpected key roi_heads.box_head.fc2"),
            (
                "MODEL: {ROI_HEADS: {NAME: CascadeROIHeads}}",
                "NAME is CascadeROIHeads; vda supports",
            ),
            ("MODEL: {BACKBONE: {NAME: build_custom}}", "cannot build this model.*build_custom"),
            ("MODEL: {RESNETS: {DEPTH: deep}}", "not a valid detectron2 config"),
            ("MODEL: {WEIGHTS: ''}", "names no MODEL.WEIGHTS"),
            ("MODEL: {WEIGHTS: missing.pth}", "missing.pth: cannot read"),
            ("SEED: !!python/object/apply:eval ['1 + 1']", "would run code"),
            ("SEED: !!python/object/apply:os.getpid []", "cannot read as YAML"),
        ],
    )
    def test_mismatched_config_error_names_cause(self, zoo_model, tmp_path, text, message):
        with pytest.raises(UserError, match=message):
            load_detector(self.write_config(zoo_model, tmp_path, text))

    def test_caffe2_backbone_initializes_training_but_is_rejected_for_inference(
        self, zoo_model, toy_data, tmp_path
    ):
        from detectron2.checkpoint import DetectionCheckpointer

        blobs = {}  # the backbone's weights under Caffe2's names
        for key, value in zoo_model.build_reference().backbone.bottom_up.state_dict().items():
            key = key.replace("stem.conv1.norm", "res_conv1_bn").replace("stem.", "")
            key = key.replace("shortcut", "branch1").replace(".norm", "_bn")
            for number, letter in zip("123", "abc", strict=True):
                key = key.replace(f".conv{number}", f".branch2{letter}")
            key = key.replace("bn.weight", "bn_s").replace(".weight", "_w").replace(".bias", "_b")
            if "running" not in key:
                blobs[key.replace(".", "_")] = torch.randn_like(value).numpy()
        file = tmp_path / "R-50.pkl"
        file.write_bytes(pickle.dumps({"blobs": blobs}, 2))
        expected = zoo_model.build_reference()
        for name, buffer in expected.named_buffers():
            if "running" in name:
                buffer.fill_("var" in name)
        DetectionCheckpointer(expected).load(str(file))

        settings = {"MODEL.CONFIG": zoo_model.model, "MODEL.WEIGHTS": file}
        detector = build_detector(toy_config(toy_data, tmp_path, settings), ["a", "b"])
        assert detector.classes == ("a", "b")
        torch.testing.assert_close(
            detector.get_bottom_up().state_dict(),
            expected.backbone.bottom_up.state_dict(),
            atol=2e-5,
            rtol=0,
        )
        with pytest.raises(UserError, match="weights for its backbone only"):
            load_detector(zoo_model.model, weights=file)

    def test_timm_resnet_gives_same_features_in_detectron2(self, zoo_model, toy_data, tmp_path):
        import timm

        settings = {"MODEL.CONFIG": "configs/detectron2/networks/faster_rcnn_R_18_small.yaml"}
        detector = build_detector(toy_config(toy_data, tmp_path, settings), ["car"])
        resnet = timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True).eval()
        images, _ = random_batch(sizes=((64, 64), (64, 64)))
        mean, std = (
            torch.tensor(resnet.pretrained_cfg[key])[:, None, None] for key in ("mean", "std")
        )
        actual = detector.get_bottom_up()(detector.normalize_images(images))["res4"]
        torch.testing.assert_close(
            actual, resnet((images.pixels - mean) / std)[3], atol=1e-3, rtol=0
        )
