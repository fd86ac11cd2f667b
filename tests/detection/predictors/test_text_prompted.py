import json
import shutil
from functools import cache

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from torchvision.ops import batched_nms, box_iou, clip_boxes_to_image

from tests.helpers.text_prompted_models import (
    MAX_CAPTION_TOKENS,
    MODEL_TYPES,
    create_text_prompted_model,
)
from tests.helpers.zoo import assert_same_boxes, make_noise_image
from vda.detection.detectors import load_detector
from vda.detection.predictors.open_vocabulary import (
    DECISION_THRESHOLDS,
    NMS_THRESHOLD,
    SCORE_THRESHOLD,
)
from vda.detection.predictors.text_prompted import is_text_prompted, load_text_prompted
from vda.errors import UserError

FAMILIES = "owlv2", "grounding-dino"


@pytest.fixture(scope="module")
def get_model(tmp_path_factory):
    return cache(lambda name: create_text_prompted_model(name, tmp_path_factory.mktemp(name)))


def predict(directory, prompts, image, precision="float32"):
    return next(load_text_prompted(directory, prompts, "cpu", precision).predict([image]))


def predict_with_transformers(directory, prompts, image):
    """Return transformers' detections of `prompts` in `image`, clipped, after NMS and rescaled."""
    processor = transformers.AutoProcessor.from_pretrained(directory)
    model = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(directory)
    inputs = processor(images=image, text=[prompts], return_tensors="pt")
    with torch.no_grad():
        outputs = model(**inputs)
    (result,) = processor.post_process_grounded_object_detection(
        outputs, threshold=-1, target_sizes=[image.shape[:2]]
    )
    if "grounding" in model.config.model_type:  # its post-processing gives phrases, not labels
        from transformers.models.grounding_dino.modeling_grounding_dino import build_label_maps

        (token_masks,) = build_label_maps(outputs.logits, inputs.input_ids)
        token_scores = outputs.logits[0].sigmoid()
        class_scores = [token_scores[:, mask.bool()].mean(1) for mask in token_masks]
        scores, labels = torch.stack(class_scores).max(0)
    else:
        scores, labels = result["scores"], result["labels"]
    boxes = clip_boxes_to_image(result["boxes"], image.shape[:2])
    is_valid = (scores > SCORE_THRESHOLD) & (boxes[:, 2:] > boxes[:, :2]).all(1)
    boxes, labels, scores = boxes[is_valid], labels[is_valid], scores[is_valid]
    indices = batched_nms(boxes, scores, labels, NMS_THRESHOLD)
    threshold = DECISION_THRESHOLDS[model.config.model_type]
    odds = scores / (1 - scores) * (1 - threshold) / threshold
    scores = odds / (1 + odds)
    return boxes[indices], labels[indices], scores[indices]


@pytest.mark.parametrize("size", [(150, 201), (233, 121)])
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_detections_equal_those_of_transformers(get_model, model_type, size):
    directory, image = get_model(model_type), make_noise_image(*size)
    prompts = ["red car", "Blue Car", "dogs", "bus, red-blue"]
    prediction = predict(directory, prompts, image)
    expected = predict_with_transformers(directory, prompts, image)
    assert_same_boxes(prediction, expected, min_match_fraction=1)
    assert len(prediction.scores) == len(expected[2])
    assert len(set(prediction.labels)) > 1
    assert (np.diff(prediction.scores) <= 0).all()


@pytest.mark.parametrize("model_type", FAMILIES)
def test_boxes_are_inside_the_image_and_not_duplicated(get_model, model_type):
    boxes = predict(get_model(model_type), ["car"], make_noise_image(60, 201)).boxes
    assert len(boxes) > 1
    assert (boxes >= 0).all() and (boxes[:, 2:] <= [201, 60]).all()
    assert (boxes[:, 2:] > boxes[:, :2]).all()
    assert box_iou(torch.tensor(boxes), torch.tensor(boxes)).triu(1).max() <= NMS_THRESHOLD


@pytest.mark.parametrize(
    ("model_type", "prompt", "text"),
    [("owlv2", "Red_car", "red car"), ("grounding-dino", "St. dog?", "st dog")],
)
def test_separators_in_a_prompt_become_spaces(get_model, model_type, prompt, text):
    directory, image = get_model(model_type), make_noise_image()
    predictor = load_text_prompted(directory, [prompt, "bus", "BUS"], "cpu", "float32")
    assert predictor.classes == (prompt, "bus")
    expected = predict_with_transformers(directory, [text, "bus"], image)
    assert_same_boxes(next(predictor.predict([image])), expected, min_match_fraction=1)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_images_are_batched_and_text_is_encoded_once(get_model, model_type):
    images = [make_noise_image(), make_noise_image()[::-1], make_noise_image(90, 70)]
    predictor = load_text_prompted(get_model(model_type), ["red car", "bus"], "cpu", "float32")
    batch_sizes, token_lookups = [], []

    def record_call(module, inputs):
        if isinstance(module, torch.nn.Conv2d) and module.in_channels == 3:
            batch_sizes.append(len(inputs[0]))
        if getattr(module, "num_embeddings", 0) == len(predictor.tokenizer):
            token_lookups.append(len(inputs[0]))

    with torch.nn.modules.module.register_module_forward_pre_hook(record_call):
        predictions = list(predictor.predict(iter(images)))
    assert batch_sizes == [2, 1]
    assert token_lookups == ([] if model_type == "owlv2" else [1])  # OWL encodes on loading
    for image, prediction in zip(images, predictions, strict=True):
        assert_same_boxes(prediction, next(predictor.predict([image])))


@pytest.mark.parametrize("model_type", FAMILIES)
def test_bfloat16_gives_distinct_float32_scores(get_model, model_type):
    arguments = get_model(model_type), ["car", "bus"], make_noise_image()
    prediction, expected = predict(*arguments, "bfloat16"), predict(*arguments)
    assert prediction.boxes.dtype == prediction.scores.dtype == np.float32
    assert len(set(prediction.scores)) == len(prediction.scores)
    assert 0 < abs(prediction.scores[:5].mean() - expected.scores[:5].mean()) < 0.05


@pytest.mark.parametrize(
    ("model_type", "prompts", "message"),
    [
        ("owlv2", [], "--classes"),
        ("owlv2", ["car", " "], "prompt ' ' has no word"),
        ("owlv2", ["car", "x" * 15], "has 15 tokens, and the model accepts 14"),
        ("owlv2", ["red car", "red_car"], "'red car' and 'red_car' have the same tokens"),
        ("grounding-dino", ["car", "zebra"], "prompt 'zebra' has no word"),
        ("grounding-dino", ["red " * 20, "car"], f"25 tokens .* accepts {MAX_CAPTION_TOKENS}"),
    ],
)
def test_invalid_prompts_are_rejected(get_model, model_type, prompts, message):
    with pytest.raises(UserError, match=message) as error:
        load_text_prompted(get_model(model_type), prompts, "cpu")
    assert str(get_model(model_type)) in str(error.value)


@pytest.mark.parametrize("pattern", ["tokenizer*", "*processor_config.json", "*.safetensors"])
def test_missing_file_is_reported(get_model, tmp_path, pattern):
    directory = tmp_path / "incomplete"
    shutil.copytree(get_model("owlv2"), directory, ignore=shutil.ignore_patterns(pattern))
    with pytest.raises(UserError, match="incomplete: "):
        load_text_prompted(directory, ["car"], "cpu")


def test_load_detector_explains_a_text_prompted_model(get_model):
    with pytest.raises(UserError, match=r"text-prompted owlv2 model.*cannot train.*--compact"):
        load_detector(get_model("owlv2"))


def test_is_text_prompted_downloads_only_for_a_hub_name(get_model, tmp_path, monkeypatch):
    requested_names = []

    def download_config(name, file_name):
        requested_names.append(name)
        if name != "example/owl":
            raise FileNotFoundError(name)
        return get_model("owlv2") / file_name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_config)
    assert all(is_text_prompted(get_model(model_type)) for model_type in MODEL_TYPES)
    assert is_text_prompted(f"transformers:{get_model('owlv2')}")
    for content in '{"model_type": "detr"}', "[]", "{":
        (tmp_path / "config.json").write_text(content)
        assert not is_text_prompted(tmp_path)
    other_models = "torchvision:fcos_resnet50_fpn", "runs/best.pt", "Misc/config", tmp_path / "x"
    assert not any(map(is_text_prompted, other_models))
    assert not requested_names
    assert is_text_prompted("example/owl")
    assert not is_text_prompted("example/missing")


def test_detect_command_takes_prompts_from_classes(get_model, run_cli, toy_data, tmp_path):
    arguments = "detect", get_model("owlv2"), toy_data / "fog/val/images", "--output", tmp_path
    assert "--classes" in run_cli(*arguments)[0]
    assert run_cli(*arguments, "--classes", 'red car,"bus, blue"')[0] == 0
    detections = json.loads((tmp_path / "detections.json").read_text())
    assert [category["name"] for category in detections["categories"]] == ["red car", "bus, blue"]
    assert detections["annotations"]
