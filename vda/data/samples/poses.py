"""Images with poses: a directory with poses.csv, or an .npz file with an array `poses`."""

import posixpath
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vda.data.formats import TRAINING_SPLITS
from vda.data.samples import Samples, read_samples
from vda.data.samples.base import require_finite
from vda.data.samples.columns import select_columns
from vda.errors import UserError, convert_to_user_error

TABLE_NAME = "poses.csv"
ARRAY_NAME = "poses"


class PoseDataset(NamedTuple):
    """N images, and their `poses` (N, P), whose columns are `names`. An unknown pose is NaN."""

    samples: Samples
    poses: NDArray[np.float64]
    names: Sequence[str]

    @property
    def has_pose(self) -> np.ndarray:
        """(N,) mask of the images whose pose is known."""
        return ~np.isnan(self.poses[:, 0])


def read_images(name: str | Path, splits: Sequence[str], in_config: bool = True) -> Samples:
    """Read the images at `name`, without their poses. The arguments are `read_samples`'s."""
    samples = read_samples(name, in_config, splits, has_clips=False)
    if samples.images is None:
        raise UserError(f"{samples.source}: contains features, but pose regression needs images")
    return samples


def read_training_set(name: str, names: Sequence[str] = ()) -> PoseDataset:
    """Read the dataset at `name`, in which every image needs a pose. See `attach_poses`."""
    samples = read_images(name, TRAINING_SPLITS)
    dataset = attach_poses(samples, names)
    if not dataset.has_pose.all():
        raise UserError(
            f"{samples.locate_sample(int(dataset.has_pose.argmin()))} has no pose. Expected a row "
            f"with this name in the column 'file' of {TABLE_NAME}, or an array {ARRAY_NAME!r}."
        )
    return dataset


def attach_poses(samples: Samples, names: Sequence[str] = ()) -> PoseDataset:
    """Read the poses of `samples`, if there are any.

    Args:
        samples: The images of a directory or an .npz file.
        names: The expected pose columns, in order. By default, those of the dataset.
    """
    table = _read_table(samples.source) if samples.source.is_dir() else _read_array(samples)
    if table is None:
        return PoseDataset(samples, np.full((len(samples), len(names) or 1), np.nan), names)
    rows = select_columns(table, names)
    names = names or table.columns or [f"pose_{index}" for index in range(rows.shape[1])]
    if rows.shape[1] != len(names):
        raise UserError(f"{table.source}: has {rows.shape[1]} values a pose; expected {len(names)}")
    pose_by_path: dict[str, NDArray[np.float64]] = {}
    for index, path in enumerate(map(_normalize_path, table.names)):
        if path in pose_by_path:
            raise UserError(f"{table.locate_sample(index)} has more than one pose")
        pose_by_path[path] = rows[index]
    unknown_pose = np.full(len(names), np.nan)
    poses = [pose_by_path.get(_normalize_path(name), unknown_pose) for name in samples.names]
    samples = replace(samples, problems=[*samples.problems, *table.problems])
    return PoseDataset(samples, np.array(poses), names)


def _read_table(directory: Path) -> Samples | None:
    path = directory / TABLE_NAME
    if not path.exists():
        return None
    table = read_samples(path)
    if any(table.labels):
        raise UserError(
            f"{path}: has a column of class labels (label, class, target, or y without x). "
            "Rename it if it is part of the pose, or else remove it."
        )
    return table


def _read_array(samples: Samples) -> Samples | None:
    path = samples.source
    if path.suffix.lower() != ".npz":
        return None
    with convert_to_user_error(path, "cannot read the poses", Exception), np.load(path) as arrays:
        poses = arrays.get(ARRAY_NAME)
    if poses is None:
        return None
    is_numeric = poses.dtype.kind in "iuf" and poses.size
    if not is_numeric or poses.ndim not in (1, 2) or len(poses) != len(samples):
        raise UserError(
            f"{path}: expected {ARRAY_NAME!r} to be numbers of shape ({len(samples)},) or "
            f"({len(samples)}, P), not {poses.shape} of {poses.dtype}"
        )
    rows = require_finite(
        path, poses.reshape(len(poses), -1).astype(float), "pose", range(len(poses))
    )
    return Samples(path, samples.names, samples.labels, rows)


def _normalize_path(path: str) -> str:
    return posixpath.normpath(unicodedata.normalize("NFC", path).replace("\\", "/"))
