"""The pose regressor, and its format on disk."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from vda.classification.deep.network import Architecture, Network, run_in_batches
from vda.core.subspaces import FeatureMatrix
from vda.data.formats import TEST_SPLITS
from vda.data.samples import Samples
from vda.data.samples.poses import read_images
from vda.detection.detectors.saved import (
    ModelMetadata,
    Preprocessing,
    read_metadata,
    read_weights,
    write_model,
)
from vda.engine.device import Runtime
from vda.errors import UserError, convert_to_user_error

FRAMEWORK = "pose"  # In model.json.


class PoseRegressor:
    """Predicts P numbers for each image.

    Args:
        network: Its P outputs are the standardized pose.
        names: The names of the P numbers.
        mean: (P,) mean pose of the source.
        deviation: (P,) standard deviation of the source's poses.
        runtime: The device and precision of inference.
    """

    def __init__(
        self,
        network: Network,
        names: Sequence[str],
        mean: FeatureMatrix,
        deviation: FeatureMatrix,
        runtime: Runtime,
    ) -> None:
        self.network = network
        self.names = list(names)
        self.mean = mean
        self.deviation = deviation
        self.runtime = runtime

    def predict(self, samples: Samples | str | Path) -> FeatureMatrix:
        """Return the (N, P) poses of `samples`, which may be the path of a dataset."""
        if not isinstance(samples, Samples):
            samples = read_images(samples, TEST_SPLITS, in_config=False)
        model = torch.nn.Sequential(self.network.encoder, self.network.classifier)
        batches = run_in_batches(model, samples, self.network.architecture.image_size, self.runtime)
        return np.concatenate([*batches]) * self.deviation + self.mean

    def save(self, directory: Path) -> None:
        """Write model.json and model.safetensors to `directory`, replacing any earlier model."""
        mean, std = self.network.encoder[0].get_buffer("statistics").tolist()
        metadata = ModelMetadata(
            framework=FRAMEWORK,
            architecture=self.network.architecture.model_dump(
                mode="json", include=set(Architecture.model_fields)
            ),
            classes=tuple(self.names),
            unnamed_outputs=(),
            preprocessing=Preprocessing(mean=mean, std=std),
        )
        statistics = {"pose_statistics": torch.from_numpy(np.stack([self.mean, self.deviation]))}
        write_model(directory, metadata, self.network.state_dict() | statistics, replace=True)


def load_pose_regressor(path: str | Path, device: str = "auto") -> PoseRegressor:
    """Load the model directory `path`, or the model of the run directory `path`, on `device`."""
    directory = Path(path).expanduser()
    if (directory / "model").is_dir():
        directory /= "model"
    metadata = read_metadata(directory)
    if metadata.framework != FRAMEWORK:
        raise UserError(f"{directory}: holds a {metadata.framework} model, not a pose regressor")
    weights = read_weights(directory / metadata.weights)
    error_types = ValueError, KeyError, RuntimeError
    with convert_to_user_error(directory, "cannot load the pose regressor", *error_types):
        architecture = Architecture.model_validate(metadata.architecture)
        network = Network(architecture, len(metadata.classes), download=False)
        mean, deviation = weights.pop("pose_statistics").numpy()
        network.load_state_dict(weights)
    return PoseRegressor(network, metadata.classes, mean, deviation, Runtime.choose(device))
