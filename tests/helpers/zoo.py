"""Small models with random weights, built and saved by each framework without vda."""

import copy
import importlib.util
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision

from tests.helpers import reference_models
from tests.helpers.transformers_settings import DINOV3_SETTINGS, IMAGE_SIZES, MODEL_SETTINGS
from vda.detection.detectors import load_detector

CLASSES = ["person", "bus", "car"]
MIN_SIZE, MAX_SIZE = 96, 160


@dataclass
class ZooModel:
    """A model on disk, which both vda and its framework can load."""

    framework: str
    model: str  # the `model` argument of `load_detector`
    build_reference: Callable  # returns the framework's unwrapped model
    predict: Callable  # maps an image to the framework's (boxes, labels, scores)
    weights: str = ""  # the `weights` argument of `load_detector`

    def load(self, device="cpu"):
        """Return the model as a float32 `Detector` on `device`."""
        names = CLASSES if self.weights else ()
        detector = load_detector(self.model, device, "float32", self.weights, names)
        if self.framework == "torchvision":  # a state dict has no image size
            sizes = {"min_size": MIN_SIZE, "max_size": MAX_SIZE}
            resize = detector.preprocessing.resize.model_copy(update=sizes)
            detector.preprocessing = detector.preprocessing.model_copy(update={"resize": resize})
        return detector

    @property
    def settings(self):
        """The config keys that initialize a training run from this model."""
        if not self.weights:
            return {"MODEL.WEIGHTS": self.model}
        return {
            "MODEL.CONFIG": self.model,
            "MODEL.WEIGHTS": self.weights,
            "MODEL.CLASS_NAMES": str(CLASSES),
        }


def randomize_norms(model, mean_bias=0):
    """Randomize `model`'s batch norms. New ones are the identity, which hides folding errors."""
    for module in model.modules():
        if hasattr(module, "running_var"):
            module.weight.data.uniform_(0.4, 0.8)
            module.running_var.uniform_(0.7, 1.4)
            module.bias.data.normal_(mean_bias, 0.1)
            module.running_mean.normal_(0, 0.1)


def initialize_unit_variance(model, run_forward, mean_norm_bias=0):
    """Scale each layer of `model` to unit output variance, so that scores depend on the input.

    `run_forward(model)` runs the calibration pass. Returns `model`, in evaluation mode.
    """

    def rescale_layer(name, layer, _, output):
        target_std = 0.3 if "bbox" in name or "deltas" in name else 1
        # D-FINE adds a near-constant term to its logits, which would saturate at unit variance.
        divisor = (output.abs().max() if "lqe" in name else output.std()) / target_std
        if layer not in scaled_layers and divisor > 0:
            scaled_layers.add(layer)
            for parameter in layer.parameters(recurse=False):
                parameter.data /= divisor
            return output / divisor
        return None

    scaled_layers, hooks = set(), []
    randomize_norms(model, mean_norm_bias)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            layer.weight.data.normal_(0, layer.weight[0].numel() ** -0.5)
            if layer.bias is not None:
                layer.bias.data.zero_()
            hooks.append(layer.register_forward_hook(partial(rescale_layer, name)))
    with torch.no_grad():
        run_forward(model.eval())
    for hook in hooks:
        hook.remove()
    return model


def make_noise_image(height=150, width=201):
    """Return an (H, W, 3) uint8 image of multi-scale noise, in which no two regions match."""
    generator = torch.Generator().manual_seed(height)
    octaves = [torch.rand(1, 3, side, side, generator=generator) for side in (4, 12, 40, 120)]
    pixels = sum(torch.nn.functional.interpolate(noise, (height, width)) for noise in octaves) / 4
    pixels = (2 * pixels[0] - 0.5).clamp(0, 1)  # doubles the contrast
    return pixels.mul(255).byte().permute(1, 2, 0).contiguous().numpy()


def create_torchvision_model(name, directory):
    """Save the torchvision architecture `name` in `directory`, and return its `ZooModel`."""

    def build_reference():
        sizes = {"min_size": MIN_SIZE, "max_size": MAX_SIZE}
        model = torchvision.models.get_model(name, weights_backbone=None, num_classes=4, **sizes)
        if weights_path.exists():
            model.load_state_dict(torch.load(weights_path))
        return model.eval()

    weights_path = directory / "weights.pth"
    model = initialize_unit_variance(
        build_reference(),
        lambda model: reference_models.run_torchvision_model(model, make_noise_image()),
    )
    torch.save(model.state_dict(), weights_path)
    predict = partial(reference_models.run_torchvision_model, model)
    return ZooModel(
        "torchvision", f"torchvision:{name}", build_reference, predict, str(weights_path)
    )


SMALL_RESNET_SETTINGS = [
    *("MODEL.RESNETS.STEM_OUT_CHANNELS", 8, "MODEL.RESNETS.RES2_OUT_CHANNELS", 16),
    *("MODEL.RESNETS.WIDTH_PER_GROUP", 4, "MODEL.FPN.OUT_CHANNELS", 16),
    *("MODEL.ROI_BOX_HEAD.FC_DIM", 32, "MODEL.ROI_MASK_HEAD.CONV_DIM", 8),
    *("MODEL.RPN.POST_NMS_TOPK_TEST", 60, "MODEL.RPN.POST_NMS_TOPK_TRAIN", 60),
    *("MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 32, "MODEL.RPN.BATCH_SIZE_PER_IMAGE", 32),
    *("MODEL.ROI_HEADS.NUM_CLASSES", 3, "MODEL.RETINANET.NUM_CLASSES", 3),
    *("INPUT.MIN_SIZE_TEST", MIN_SIZE, "INPUT.MAX_SIZE_TEST", MAX_SIZE),
    *("MODEL.DEVICE", "cpu", "MODEL.BACKBONE.FREEZE_AT", 0),
]


def create_detectron2_model(zoo_name, suffix, settings, directory):
    """Save a reduced `zoo_name` model with the config `settings`, as a `suffix` file."""
    pytest.importorskip("detectron2")
    from detectron2.checkpoint import DetectionCheckpointer
    from detectron2.config import get_cfg
    from detectron2.modeling import build_model

    from vda.detection.detectors.detectron2.config import ZOO_DIRECTORY

    weights_path = directory / f"weights{suffix}"
    config = get_cfg()
    config.merge_from_file(str(ZOO_DIRECTORY / zoo_name))
    config.merge_from_list([*SMALL_RESNET_SETTINGS, *settings, "MODEL.WEIGHTS", str(weights_path)])
    (directory / "config.yaml").write_text(config.dump())
    image = torch.from_numpy(make_noise_image()).permute(2, 0, 1).float()
    model = initialize_unit_variance(build_model(config), lambda model: model([{"image": image}]))
    if suffix == ".pkl":
        arrays = {key: value.numpy() for key, value in model.state_dict().items()}
        weights_path.write_bytes(
            pickle.dumps({"model": arrays, "__author__": "a test"}, protocol=2)
        )
    else:
        DetectionCheckpointer(model, directory, save_to_disk=True).save(
            weights_path.stem, iteration=9
        )

    def build_reference():
        model = build_model(config)
        DetectionCheckpointer(model).load(str(weights_path))
        return model

    predict = partial(reference_models.detectron2, directory)
    return ZooModel(
        "detectron2", str(directory / "config.yaml"), build_reference, predict, str(weights_path)
    )


def build_transformers_config(model_type, **overrides):
    import transformers

    widths = {"embedding_size": 8, "hidden_sizes": [8, 16, 24, 32], "depths": [1] * 4}
    layers = {"encoder_layers": 1, "decoder_layers": 2, "d_model": 32, "num_queries": 20}
    layers |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "dropout": 0.0}
    if model_type == "yolos":
        settings = {"hidden_size": 24, "num_hidden_layers": 1, "intermediate_size": 32}
        settings |= {"num_detection_tokens": 20, "image_size": [64, 96]}
    elif model_type in MODEL_SETTINGS:
        settings = layers | MODEL_SETTINGS[model_type]
    elif model_type in ("rt_detr", "rt_detr_v2", "d_fine"):
        backbone = transformers.RTDetrResNetConfig(**widths, out_indices=[2, 3, 4])
        settings = layers | {"backbone_config": backbone, "encoder_in_channels": [16, 24, 32]}
        settings |= {"encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
    else:
        backbone = transformers.ResNetConfig(**widths, out_indices=[2, 3, 4])
        settings = layers | {"backbone_config": backbone, "hidden_size": 32}
        if model_type in ("conditional_detr", "dab-detr", "deformable_detr"):
            settings["num_queries"] = 40  # their processors report 100 pairs of query and class
    labels = {
        "id2label": dict(enumerate(CLASSES)),
        "label2id": {name: index for index, name in enumerate(CLASSES)},
    }
    settings = copy.deepcopy(settings | labels | overrides)  # transformers modifies nested dicts
    return transformers.AutoConfig.for_model(model_type, **settings)


def create_transformers_model(model_type, processor_name, overrides, directory):
    """Save a small `model_type` model with config `overrides`, and its image processor."""
    import transformers

    size = {"shortest_edge": MIN_SIZE, "longest_edge": MAX_SIZE}
    size = {"height": MIN_SIZE, "width": MAX_SIZE} if processor_name == "RTDetr" else size
    size = IMAGE_SIZES.get(model_type, size)
    processor = getattr(transformers, f"{processor_name}ImageProcessor")(size=size)
    processor.save_pretrained(directory)
    model_class = transformers.AutoModelForObjectDetection
    inputs = processor(images=make_noise_image(), return_tensors="pt")
    model = model_class.from_config(build_transformers_config(model_type, **overrides))
    for name, parameter in model.named_parameters():
        if "query" in name or "detection_tokens" in name:
            parameter.data.normal_()
    initialize_unit_variance(model, lambda model: model(**inputs)).save_pretrained(directory)
    build_reference = partial(model_class.from_pretrained, directory)
    predict = partial(reference_models.transformers, directory)
    return ZooModel("transformers", str(directory), build_reference, predict)


def require_ultralytics():
    """Skip the test without Ultralytics. Otherwise import it offline, as vda does."""
    if not importlib.util.find_spec("ultralytics"):
        pytest.skip("needs ultralytics")
    importlib.import_module("vda.detection.detectors.ultralytics.library")


def build_yolo(config_name, **overrides):
    """Return Ultralytics' model `config_name` at half the nano width, with random weights."""
    require_ultralytics()
    from ultralytics.nn import tasks

    config = tasks.yaml_model_load(f"{config_name}.yaml")
    config |= {"scale": "n", "scales": {"n": [0.33, 0.125, 1024]}} | overrides
    model_classes = {"seg": tasks.SegmentationModel, "pose": tasks.PoseModel}
    model_class = model_classes.get(config_name.partition("-")[2], tasks.DetectionModel)
    model = model_class(config, nc=len(CLASSES), verbose=False)
    model.names = dict(enumerate(CLASSES))
    head = model.model[-1]
    distribution_bins = {key: value.clone() for key, value in head.dfl.state_dict().items()}
    pixels = torch.from_numpy(make_noise_image(128, 192)).permute(2, 0, 1)[None] / 255
    # Around 0, SiLU's gain grows with its input, so some images would saturate the scores.
    initialize_unit_variance(model, lambda model: model(pixels), mean_norm_bias=0.3)
    head.dfl.load_state_dict(distribution_bins)
    for tower in [*head.cv2, *getattr(head, "one2one_cv2", ())]:
        # Distances of a few cells, whether they are regressed directly or as a distribution.
        tower[-1].bias.data = 3 - torch.arange(head.reg_max).repeat(4) / 2
    return model


def save_yolo(model, path, **train_arguments):
    """Write `model` to `path` as Ultralytics' trainer does, and return `path`."""
    task = {"SegmentationModel": "segment", "PoseModel": "pose"}.get(type(model).__name__, "detect")
    train_arguments = {"imgsz": MAX_SIZE, "task": task} | train_arguments
    torch.save(
        {"ema": copy.deepcopy(model).half(), "model": None, "train_args": train_arguments}, path
    )
    return path


def create_ultralytics_model(config_name, directory):
    """Save a small YOLO of the architecture `config_name` as best.pt."""
    path = save_yolo(build_yolo(config_name), directory / "best.pt")

    def build_reference():
        from ultralytics.cfg import get_cfg

        model = torch.load(path, weights_only=False)["ema"].float()
        model.args = get_cfg()
        return model

    predict = partial(reference_models.ultralytics, path)
    return ZooModel("ultralytics", str(path), build_reference, predict)


YOLO_NAMES = "yolov8", "yolo11", "yolo26"
NON_DEFAULT_SETTINGS = [
    *("MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG", True, "INPUT.FORMAT", "RGB"),
    *("MODEL.ROI_BOX_HEAD.POOLER_TYPE", "ROIAlign", "MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO", 2),
    *("MODEL.ROI_BOX_HEAD.NUM_CONV", 1, "MODEL.ROI_BOX_HEAD.CONV_DIM", 32),
    *("MODEL.ROI_BOX_HEAD.NORM", "GN", "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE", "giou"),
    *("MODEL.RPN.CONV_DIMS", [-1, 8], "MODEL.RPN.BOUNDARY_THRESH", 20),
    *("MODEL.RPN.SMOOTH_L1_BETA", 0.1, "MODEL.RPN.LOSS_WEIGHT", 2.0),
    *("MODEL.ANCHOR_GENERATOR.OFFSET", 0.5, "MODEL.PIXEL_STD", [57.0, 58.0, 59.0]),
]
MODEL_FACTORIES = {
    "torchvision-rcnn": partial(create_torchvision_model, "fasterrcnn_mobilenet_v3_large_320_fpn"),
    "torchvision-retinanet": partial(create_torchvision_model, "retinanet_resnet50_fpn"),
    "torchvision-retinanet-v2": partial(create_torchvision_model, "retinanet_resnet50_fpn_v2"),
    "torchvision-fcos": partial(create_torchvision_model, "fcos_resnet50_fpn"),
    "detectron2-fpn": partial(
        create_detectron2_model, "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml", ".pkl", []
    ),
    "detectron2-c4": partial(
        create_detectron2_model, "COCO-Detection/faster_rcnn_R_50_C4_1x.yaml", ".pth", []
    ),
    "detectron2-mask": partial(
        create_detectron2_model,
        "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml",
        ".pth",
        NON_DEFAULT_SETTINGS,
    ),
    "detectron2-retinanet": partial(
        create_detectron2_model, "COCO-Detection/retinanet_R_50_FPN_1x.yaml", ".pkl", []
    ),
    **{name: partial(create_ultralytics_model, name) for name in YOLO_NAMES},
    "detr": partial(create_transformers_model, "detr", "Detr", {}),
    "rt_detr": partial(create_transformers_model, "rt_detr", "RTDetr", {}),
    "d_fine": partial(create_transformers_model, "d_fine", "RTDetr", {}),
    "table-transformer": partial(create_transformers_model, "table-transformer", "Detr", {}),
    "yolos": partial(create_transformers_model, "yolos", "Yolos", {}),
    "conditional_detr": partial(
        create_transformers_model, "conditional_detr", "ConditionalDetr", {}
    ),
    "dab-detr": partial(create_transformers_model, "dab-detr", "ConditionalDetr", {}),
    "deformable_detr": partial(
        create_transformers_model, "deformable_detr", "DeformableDetr", {"with_box_refine": True}
    ),
    "rt_detr_v2": partial(create_transformers_model, "rt_detr_v2", "RTDetr", {}),
    "rf_detr": partial(create_transformers_model, "rf_detr", "RfDetr", {}),
    "lw_detr": partial(create_transformers_model, "lw_detr", "DeformableDetr", {}),
    "deimv2": partial(create_transformers_model, "deimv2", "RTDetr", {}),
    "deimv2-dinov3": partial(
        create_transformers_model, "deimv2", "RTDetr", {"backbone_config": DINOV3_SETTINGS}
    ),
}


def create_zoo(root: Path):
    """Return a function from a key of `MODEL_FACTORIES` to its model, created once in `root`."""
    cache = {}

    def get_model(name):
        if name not in cache:
            with torch.random.fork_rng():
                torch.manual_seed(0)
                (root / name).mkdir(exist_ok=True)
                cache[name] = MODEL_FACTORIES[name](root / name)
        return cache[name]

    return get_model


def get_output_ids(detector, labels):
    """Convert `detector`'s `labels` to the output ids that its framework reports."""
    return detector.outputs.first_ids.cpu().numpy()[labels]


def assert_same_boxes(
    actual, expected, box_tolerance=0.02, score_tolerance=1e-4, min_match_fraction=0.95
):
    """Assert that nearly all detections in `actual` have a match in `expected`, and conversely.

    A few may be unmatched, because NMS can keep either of two boxes with nearly equal scores.

    Args:
        actual: (boxes, labels, scores).
        expected: (boxes, labels, scores).
        box_tolerance: The maximum difference of matching coordinates, in pixels.
        score_tolerance: The maximum difference of matching scores.
        min_match_fraction: The minimum fraction of each side's detections that have a match.
    """
    boxes, labels, scores = map(np.asarray, actual)
    expected_boxes, expected_labels, expected_scores = map(np.asarray, expected)
    assert len(boxes) >= 5, "too few detections to compare"
    assert np.ptp(scores) > 10 * score_tolerance, "the scores are too similar to compare"
    is_match = np.abs(boxes[:, None] - expected_boxes).max(2) <= box_tolerance
    is_match &= labels[:, None] == expected_labels
    is_match &= np.abs(scores[:, None] - expected_scores) <= score_tolerance
    # The frameworks also report empty boxes, and torchvision its unused label 0. Those count
    # towards the detection limit, so `actual` can extend to lower scores than `expected`.
    has_area = (expected_boxes[:, 2:] > expected_boxes[:, :2]).all(1)
    is_comparable = has_area & np.isin(expected_labels, labels)
    is_below_cutoff = scores < expected_scores.min()
    assert is_match.any(1)[~is_below_cutoff].mean() >= min_match_fraction
    assert is_match.any(0)[is_comparable].mean() >= min_match_fraction
