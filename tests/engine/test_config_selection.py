"""A benchmark, a model and methods combine without a config file for each combination."""

import pytest

from tests.helpers.support import TOY_CONFIG
from vda.detection.config import TrainConfig
from vda.detection.transfer.config import StudyConfig
from vda.engine.config_selection import ConfigSelection
from vda.errors import UserError
from vda.segmentation.config import TrainConfig as SegmentationConfig


@pytest.mark.parametrize(
    ("file", "benchmark", "model", "method"),
    [
        ("carla_to_kitti/best", "carla_to_kitti", "", "best"),
        ("carla_to_kitti/da_faster", "carla_to_kitti", "", "da_faster"),
        ("sim10k_to_cityscapes/source_only", "sim10k_to_cityscapes", "", ""),
        ("vkitti2_to_kitti/best", "vkitti2_to_kitti", "r50_fpn", "configs/methods/best.yaml"),
    ],
)
def test_selection_equals_the_shipped_config(file, benchmark, model, method):
    expected = TrainConfig.load(f"configs/{file}.yaml")
    selection = ConfigSelection("", benchmark, model, [method] if method else [])
    overrides = ["OUTPUT_DIR", expected.output_dir] if model else []
    assert TrainConfig.load(selection, overrides) == expected


def test_model_and_methods_replace_their_sections():
    selection = ConfigSelection(
        "configs/carla_to_kitti/best.yaml", model="r50_fpn", methods=["aldi", "da_faster"]
    )
    config = TrainConfig.load(selection, ["ADAPT.DA_FASTER.WEIGHT", 0.5])
    assert config.model == TrainConfig.load("configs/base/r50_fpn.yaml").model
    assert set(config.adapt.enabled_methods) == {"mean_teacher", "da_faster"}
    assert config.adapt.enabled_methods["da_faster"].weight == 0.5
    assert config.output_dir == "output/carla_to_kitti/best"


def test_each_method_is_a_row_of_a_study():
    config = StudyConfig.load(
        ConfigSelection("", "carla_to_kitti", "my/best.pt", ["aldi", "subspace"])
    )
    assert [row.name for row in config.list_rows()] == ["source only", "aldi", "subspace", "oracle"]
    assert config.model.weights == "my/best.pt"
    assert config.output_dir == "output/carla_to_kitti/best+study"


def test_segmentation_has_its_own_methods():
    selection = ConfigSelection("", "segmentation/gta5_to_cityscapes", methods=["mean_teacher"])
    expected = SegmentationConfig.load("configs/segmentation/gta5_to_cityscapes/mean_teacher.yaml")
    assert SegmentationConfig.load(selection) == expected


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        (ConfigSelection(), "either --config-file or --benchmark"),
        (ConfigSelection("", "kitti"), "expected one of .*carla_to_kitti"),
        (
            ConfigSelection(TOY_CONFIG, methods=["mean_techer"]),
            "--method mean_techer: .*MEAN_TEACHER",
        ),
        (ConfigSelection(TOY_CONFIG, methods=["configs/models/detr.yaml"]), "has no ADAPT section"),
    ],
)
def test_bad_selection_names_the_cause(selection, message):
    with pytest.raises(UserError, match=message):
        TrainConfig.load(selection)
