"""The full-size configs, run for two steps on generated files in each dataset's native layout."""

from itertools import chain

import pytest

from tests.helpers import layouts
from tests.helpers.support import ROOT
from vda.detection.config import TrainConfig
from vda.detection.train import train
from vda.detection.training.datasets import open_sources, open_targets, open_tests
from vda.detection.transfer.config import StudyConfig

BENCHMARKS = [path.parent.name for path in sorted(ROOT.glob("configs/*_to_*/study.yaml"))]
BENCHMARKS = [name for name in BENCHMARKS if not name.startswith(("carla_", "kitti_"))]
VKITTI_VARIANTS = sorted(path.stem for path in ROOT.glob("configs/vkitti_clone/*.yaml"))
CLONED_SEQUENCES = 1, 2, 6, 18, 20  # the KITTI tracking sequences that Virtual KITTI reproduces
SYNTHIA_CLASS_IDS = 8, 10, 11, 12, 17, 19
CITYSCAPES_CLASS_IDS = 24, 25, 26, 27, 28, 31, 32, 33


@pytest.fixture(scope="module")
def dataset_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("datasets")
    for sequence in range(21):
        layouts.write_kitti_tracking(root / "kitti_tracking", f"{sequence:04}")
    for scene in CLONED_SEQUENCES:
        layouts.write_vkitti1(root / "vkitti1", f"{scene:04}")
        for variant in "clone", *VKITTI_VARIANTS:
            layouts.write_vkitti2(root / "vkitti2", f"Scene{scene:02}", variant.replace("_", "-"))
    layouts.write_sim10k(root / "sim10k")

    boxes = [(20 * index, 10, 20 * index + 18, 60) for index in range(8)]
    objects = zip(boxes, SYNTHIA_CLASS_IDS, strict=False)
    mask = layouts.create_mask([(box, (0, 1, class_id)) for box, class_id in objects], 3)
    layouts.write_image(
        layouts.write_synthia(root / "synthia_rand") / "GT/LABELS/0000001.png", mask
    )

    objects = zip(boxes, CITYSCAPES_CLASS_IDS, strict=True)
    mask = layouts.create_mask([(box, 1000 * class_id) for box, class_id in objects])
    for split in "train", "val":
        mask_directory = (
            layouts.write_cityscapes(root / "cityscapes", split) / f"gtFine/{split}/ulm"
        )
        layouts.write_image(mask_directory / "ulm_000000_000001_gtFine_instanceIds.png", mask)
    return root


@pytest.fixture(autouse=True)
def dataset_environment(dataset_root, monkeypatch, tmp_path):
    monkeypatch.setenv("VDA_DATASETS", str(dataset_root))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.parametrize("framework", ["", "detectron2"])
@pytest.mark.parametrize(
    "name", [*(f"{benchmark}/best" for benchmark in BENCHMARKS), "vkitti_clone/fog"]
)
def test_config_trains_and_evaluates(name, framework, tiny_dino, tmp_path):
    if framework:
        pytest.importorskip("detectron2")
    settings = {
        "INPUT": "{MIN_SIZE: 48, MAX_SIZE: 64}",
        "SOLVER": "{MAX_ITER: 2, IMS_PER_BATCH: 2}",
        "ADAPT.SELF_TRAINING": "{ROUNDS: 1, SCALES: [1], MAX_IMAGES: 1, LABELLER_STEPS: 1}",
        "ADAPT.SELF_TRAINING.LABELLER": tiny_dino,
        "OUTPUT_DIR": tmp_path / "run",
    }
    config_file = ROOT / "configs" / framework / f"{name}.yaml"
    config = TrainConfig.load(config_file, list(chain.from_iterable(settings.items())))

    # Evaluate on one image only.
    _, test = open_tests(config.datasets, ["car"]).popitem()
    list_file = tmp_path / "one.txt"
    list_file.write_text(test.files[0])
    test_name = f"{config.datasets.test[0]}&list={list_file}"
    dataset_options = config.datasets.model_copy(update={"test": (test_name,)})

    metrics = train(config.model_copy(update={"datasets": dataset_options}))
    assert metrics["steps"] == 2
    assert next(iter(metrics["test"].values()))["images"] == 1


@pytest.mark.parametrize(
    "name",
    [f"{benchmark}/study" for benchmark in BENCHMARKS]
    + [f"vkitti_clone/{variant}" for variant in VKITTI_VARIANTS],
)
def test_training_data_excludes_test_images_and_cloned_sequences(name, tmp_path):
    config = StudyConfig.load(f"configs/{name}.yaml")
    detectron2_config = StudyConfig.load(f"configs/detectron2/{name}.yaml")
    assert detectron2_config.datasets == config.datasets
    assert detectron2_config.list_rows() == config.list_rows()
    assert detectron2_config.solver == config.solver

    training_files = set()
    for row in config.list_rows():
        run_config = config.build_run_config(row, 0, tmp_path)
        for dataset in *open_sources(run_config.datasets), *open_targets(run_config, tmp_path):
            training_files.update(dataset.files)
    [test] = open_tests(config.datasets, ["car"]).values()
    assert not training_files & set(test.files)
    for sequence in CLONED_SEQUENCES:
        assert not any(f"image_02/{sequence:04}" in file for file in (*training_files, *test.files))
