"""The training size follows the labelled objects unless the config sets it."""

import logging

import pytest

from tests.helpers.support import TOY_CONFIG, toy_config, toy_settings
from vda.data.dataset import DatasetBuilder
from vda.data.formats import read_labelled
from vda.data.resize import Resize
from vda.detection.config import TrainConfig
from vda.detection.image_size import choose_resize
from vda.detection.train import train
from vda.detection.transfer.config import StudyConfig
from vda.detection.transfer.study import transfer

DEFAULT_RESIZE = Resize(min_size=224, max_size=768)
AUTOMATIC_SIZE = {
    "INPUT.MIN_SIZE": "null",
    "INPUT.MAX_SIZE": "null",
    "INPUT.DEFAULT_SIZE": "[32, 64]",
}


def make_dataset(image_size, box_sides_by_class):
    builder = DatasetBuilder("boxes")
    image = builder.add_image("image.jpg", image_size)
    for name, sides in box_sides_by_class.items():
        for side in sides:
            builder.add_box(image, name, (0, 0, side, side))
    return builder.build()


@pytest.mark.parametrize(
    ("image_size", "box_sides", "expected"),
    [
        ((640, 448), {"car": [100] * 9}, 224),  # already 50 pixels
        ((1920, 1080), {"car": [54] * 9}, 480),  # 24 / 54 of 1080
        ((640, 512), {"car": [15] * 9}, 512),  # 24 pixels would need upsampling
        ((640, 512), {"car": [8] * 9}, 768),  # upsampled to 12 pixels
        ((640, 512), {"car": [2] * 9}, 1024),  # at most twofold
        ((4096, 2048), {"car": [10] * 9}, 1024),  # a long side of at most 2048
        ((640, 512), {"car": [60] * 90, "person": [15] * 10}, 512),  # the smaller class decides
        ((640, 512), {"car": [60] * 99, "bird": [15]}, 224),  # unless it is rare
        ((1024, 1024), {"car": [10] * 5 + [409.6] * 5}, 320),  # large objects still fit a crop
    ],
)
def test_image_size_follows_object_sizes(image_size, box_sides, expected):
    resize = choose_resize(DEFAULT_RESIZE, [make_dataset(image_size, box_sides)], crop=(128, 256))
    assert (resize.min_size, resize.max_size) == (expected, round(768 * expected / 224))


def test_fixed_input_size_is_unchanged():
    fixed = Resize(min_size=640, max_size=640, rule="stretch")
    assert choose_resize(fixed, [make_dataset((2000, 2000), {"car": [10]})], None) == fixed


def test_thermal_drone_uses_full_resolution(shared_data):
    sizes = TrainConfig.load("configs/own_data/source_only.yaml").input
    dataset = read_labelled(shared_data / "thermal-drone/train.json").subsample(15)
    default = Resize(min_size=sizes.default_size[0], max_size=sizes.default_size[1])
    assert sizes.min_size is None
    assert choose_resize(default, [dataset], sizes.crop).compute_output_size(640, 512) == (640, 512)


def test_train_prints_and_saves_automatic_size_unless_size_is_explicit(toy_data, tmp_path, caplog):
    caplog.set_level(logging.INFO, "vda")
    settings = AUTOMATIC_SIZE | {"SOLVER.MAX_ITER": 1}
    assert train(toy_config(toy_data, tmp_path / "a", settings))["image_size"]["min_size"] == 128
    assert "INPUT.MIN_SIZE 128, INPUT.MAX_SIZE 256, chosen from the labels" in caplog.text
    size = train(toy_config(toy_data, tmp_path / "b", settings | {"INPUT.MIN_SIZE": 48}))[
        "image_size"
    ]
    assert (size["min_size"], size["max_size"]) == (48, 64)


def test_version_1_run_resumes_with_its_stored_image_size(toy_data, tmp_path):
    version_1_sizes = {"INPUT.MIN_SIZE": 32, "INPUT.MAX_SIZE": 64, "INPUT.DEFAULT_SIZE": "null"}
    train(toy_config(toy_data, tmp_path, version_1_sizes | {"SOLVER.MAX_ITER": 1}))
    metrics = train(
        toy_config(toy_data, tmp_path, AUTOMATIC_SIZE | {"SOLVER.MAX_ITER": 2}), resume=True
    )
    assert (metrics["steps"], metrics["image_size"]["min_size"]) == (2, 32)


def test_study_uses_source_image_size_for_every_row(toy_data, tmp_path):
    settings = AUTOMATIC_SIZE | {
        "STUDY.SEEDS": 0,
        "STUDY.ORACLE": toy_data / "fog/train/labels.json",
    }
    settings |= {"DATASETS.UNLABELED": toy_data / "fog/train/images", "SOLVER.MAX_ITER": 1}
    transfer(StudyConfig.load(TOY_CONFIG, toy_settings(toy_data, tmp_path, settings)))
    configs = [TrainConfig.load(file) for file in tmp_path.glob("runs/*/seed0/run.yaml")]
    assert [config.input.min_size for config in configs] == [128, 128]
