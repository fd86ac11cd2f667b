"""`load_predictor`, and commands that pass it prompts or need a trainable model."""

import json

import pytest

from tests.helpers.support import toy_config
from tests.helpers.text_prompted_models import create_text_prompted_model
from vda.detection.predictors import load_predictor
from vda.detection.select import select
from vda.detection.train import train
from vda.errors import UserError


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("owl")
    create_text_prompted_model("owlv2", directory)
    return directory


def test_select_takes_prompts_from_classes(model_directory, toy_data, tmp_path):
    images = toy_data / "clear/val/images"
    assert len(select(model_directory, images, tmp_path, count=2, classes=["red car"])) == 2
    content = json.loads((tmp_path / "labels.json").read_text())
    assert [category["name"] for category in content["categories"]] == ["red car"]


def test_outside_labeller_is_prompted_with_the_source_classes(model_directory, toy_data, tmp_path):
    options = {"LABELLER": None, "OUTSIDE_LABELLER": str(model_directory), "ROUNDS": 1}
    settings = {"ADAPT.SELF_TRAINING": json.dumps(options), "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 1}
    assert train(toy_config(toy_data, tmp_path, settings))["uses_outside_labeller"]
    [labels_path] = tmp_path.rglob("step*.json")
    assert json.loads(labels_path.read_text())["annotations"]  # the teacher detects nothing


def test_text_prompted_model_rejects_class_names_and_training(model_directory, toy_data, tmp_path):
    with pytest.raises(UserError, match="omit --weights and --class-names"):
        load_predictor(model_directory, class_names=["car"], classes=["car"])
    with pytest.raises(UserError, match=r"is a text-prompted model.*--compact.*--teacher"):
        train(toy_config(toy_data, tmp_path, {"MODEL.WEIGHTS": model_directory}))
