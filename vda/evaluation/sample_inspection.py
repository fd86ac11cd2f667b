"""`vda data inspect` for the datasets of classifiers and pose regressors."""

from collections import Counter
from pathlib import Path

import numpy as np

from vda.core.subsampling import get_uniform_indices, subsample_uniformly
from vda.data.drawing import THUMBNAIL_WIDTH, add_caption, tile_images
from vda.data.formats import TRAINING_SPLITS, Location
from vda.data.images import ImageArray, read_size_or_unknown, write_image
from vda.data.samples import Samples, read_samples
from vda.data.samples.clips import SNIPPET_CHANNELS
from vda.data.samples.poses import PoseDataset, attach_poses
from vda.data.selection import Selection
from vda.evaluation.inspection_summary import THUMBNAIL_COUNT, Inspection, count_frequent_sizes
from vda.outputs import check_output_file

STRIP_LENGTH = 4  # images of a class, or frames of a clip, in one thumbnail
STRIP_HEIGHT = THUMBNAIL_WIDTH // STRIP_LENGTH
NO_LABEL = "(no label)"


def has_only_samples(location: Location) -> bool:
    """Return whether `location` is evidently a dataset for `inspect_samples`."""
    path, selection = location.path, Selection(str(location), location.query)
    return path.suffix.lower() in (".npz", ".mat") or "samples" in selection


def inspect_samples(name: str | Path, sheet_path: Path) -> Inspection:
    """Count the labels or summarize the poses of the dataset `name`, and draw `sheet_path`."""
    samples = read_samples(name, splits=TRAINING_SPLITS)
    check_output_file(sheet_path, overwrite=True, inputs=_list_image_files(samples))
    poses = attach_poses(samples) if samples.images is not None else None
    if poses and poses.names:
        samples, format_name, is_labelled = poses.samples, "images with poses", poses.has_pose
        statistics, thumbnails = _summarize_poses(poses), _draw_poses(poses)
    else:
        format_name, is_labelled = _get_format_name(samples), np.array(samples.labels) != ""
        counts = Counter(filter(None, samples.labels))
        statistics = {label: {"samples": counts[label]} for label in sorted(counts)}
        thumbnails = _draw_classes(samples) if samples.rows is None else []
    if thumbnails:
        write_image(sheet_path, tile_images(thumbnails))
    return Inspection(
        source=str(samples.source),
        format=format_name,
        images=len(samples),
        empty_images=int((~is_labelled).sum()),
        sizes=count_frequent_sizes(_list_sizes(samples)),
        classes=statistics,
        choices={},
        problems=[*samples.problems, *([] if is_labelled.any() else ["no sample has a label"])],
        sheet=str(sheet_path) if thumbnails else None,
    )


def _get_format_name(samples: Samples) -> str:
    if samples.rows is not None:
        return "feature table"
    return "images by class" if samples.clips is None else "clips by class"


def _list_image_files(samples: Samples) -> list[str]:
    if isinstance(samples.images, list):
        return samples.images
    return [file for clip in samples.clips or () for file in clip.frame_files]


def _list_sizes(samples: Samples) -> list[tuple[int, int]]:
    """Return the (width, height) of each image or clip."""
    if isinstance(samples.images, np.ndarray):
        return [(samples.images.shape[2], samples.images.shape[1])] * len(samples)
    if samples.images:
        return [*map(read_size_or_unknown, samples.images)]
    return [clip.frame_size for clip in samples.clips or ()]


def _summarize_poses(dataset: PoseDataset) -> dict[str, dict[str, float | None]]:
    return {
        name: {
            key: float(reduce(values)) if len(values) else None
            for key, reduce in (("min", np.min), ("mean", np.mean), ("max", np.max))
        }
        for name, values in zip(dataset.names, dataset.poses[dataset.has_pose].T, strict=True)
    }


def _draw_poses(dataset: PoseDataset) -> list[ImageArray]:
    """Return thumbnails of evenly spaced images, each above its pose."""
    indices = get_uniform_indices(len(dataset.samples), THUMBNAIL_COUNT)
    images = dataset.samples.load_images(indices, THUMBNAIL_WIDTH // 2)
    return [
        add_caption(image, ", ".join(map("{} {:.4g}".format, dataset.names, pose)))
        for image, pose in zip(images, dataset.poses[indices], strict=True)
    ]


def _draw_classes(samples: Samples) -> list[ImageArray]:
    """Return a thumbnail for each of some classes: a few of its images, or one clip's frames."""
    labels, thumbnails = np.array(samples.labels), []
    for label in subsample_uniformly(np.unique(labels), THUMBNAIL_COUNT):
        indices = np.flatnonzero(labels == label)
        if samples.clips is None:
            images = [
                *samples.load_images(subsample_uniformly(indices, STRIP_LENGTH), STRIP_HEIGHT)
            ]
        else:
            [snippets] = samples.load_images(indices[:1], STRIP_HEIGHT, STRIP_LENGTH)
            starts = range(0, snippets.shape[2], SNIPPET_CHANNELS)
            images = [snippets[..., start : start + 3] for start in starts]
        thumbnails.append(add_caption(np.hstack(images), str(label) or NO_LABEL))
    return thumbnails
