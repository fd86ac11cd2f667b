"""`vda data inspect`: statistics, integrity checks and a contact sheet of a dataset."""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vda.core.subsampling import get_uniform_indices, subsample_uniformly
from vda.data.dataset import ANY_CLASS, UNIT_SIZE, Dataset
from vda.data.drawing import draw_labels, tile_images
from vda.data.formats import locate_dataset, read_labelled, read_unlabelled
from vda.data.formats.base import NoLabelsError
from vda.data.image_headers import describe_unread_pages
from vda.data.images import find_image_errors, read_image, write_image
from vda.data.samples import poses
from vda.data.segmentation.dataset import MaskDataset, read_mask_dataset
from vda.data.segmentation.overlays import draw_thumbnail
from vda.data.segmentation.validation import check_mask_dataset
from vda.errors import UserError, refuse_url
from vda.evaluation.inspection_summary import THUMBNAIL_COUNT, Inspection, count_frequent_sizes
from vda.evaluation.sample_inspection import has_only_samples, inspect_samples
from vda.outputs import check_output_file

SAMPLES_HINT = "For images or clips in a subdirectory per class, pass --samples."
ANY_CLASS_NAME = "(all classes)"


def inspect(
    path: str | Path,
    output: str | Path | None = None,
    overwrite: bool = False,
    masks: bool = False,
    samples: bool = False,
) -> Inspection:
    """Count a dataset's labels, check every image for damage, and draw a contact sheet.

    Args:
        path: A dataset in any supported format, or unlabelled images.
        output: The contact sheet's PNG or JPEG file. The default, output/inspect/NAME.png, is
            always replaced.
        overwrite: Whether to replace an existing `output`.
        masks: Whether to read class masks even if the dataset has boxes too.
        samples: Whether to read it as a classifier does, with subdirectories as classes.

    Returns:
        The statistics and the problems.
    """
    location = locate_dataset(path, in_config=False)
    name = re.sub(r"[^\w.-]+", "_", location.path.stem)
    refuse_url(output or "", "a local file as --output")
    sheet_path = Path(output or f"output/inspect/{name}.png").expanduser()
    if sheet_path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise UserError(f"{sheet_path}: the sheet must be a .png or .jpg file")
    check_output_file(sheet_path, overwrite or not output)
    if masks and samples:
        raise UserError("Choose --masks or --samples, not both.")
    if masks:
        return _inspect_masks(read_mask_dataset(location), sheet_path)
    if samples or has_only_samples(location):
        return inspect_samples(path, sheet_path)
    try:
        dataset = read_labelled(location, quiet=True)
        problems = list(dataset.problems)
    except NoLabelsError as label_error:
        with suppress(NoLabelsError):
            return _inspect_masks(read_mask_dataset(location), sheet_path)
        if (location.path / poses.TABLE_NAME).is_file():
            return inspect_samples(path, sheet_path)
        try:
            dataset = read_unlabelled(location)
        except UserError as image_error:
            raise UserError(f"{label_error}\n{image_error}\n{SAMPLES_HINT}") from image_error
        problems = [str(label_error).removeprefix(f"{location}: "), *dataset.problems]
        if len({Path(file).parent for file in dataset.files.tolist()}) > 1:
            problems.append(SAMPLES_HINT)
    check_output_file(sheet_path, overwrite=True, inputs=dataset.files.tolist())

    problems += describe_unread_pages(dataset.files.tolist())
    image_errors = dict(find_image_errors(dataset, find_truncated=True))
    readable_indices = np.delete(np.arange(len(dataset)), list(image_errors))
    thumbnails = []
    for index in _select_sample_indices(dataset, readable_indices):
        try:
            thumbnails.append(draw_labels(dataset[index], dataset.classes))
        except UserError as error:
            image_errors[index] = str(error)
    if thumbnails:
        write_image(sheet_path, tile_images(thumbnails))

    objects = dataset.select_boxes(~dataset.ignored)
    problems += _describe_problems(objects, image_errors)
    return Inspection(
        source=str(dataset.source),
        format=dataset.format,
        images=len(dataset),
        empty_images=len(dataset) - len(np.unique(objects.image_indices)),
        sizes=count_frequent_sizes(dataset.sizes.tolist()),
        classes=_compute_class_statistics(dataset),
        choices={key: dict(values) for key, values in dataset.choices.items()},
        problems=list(dict.fromkeys(problems)),
        sheet=str(sheet_path) if thumbnails else None,
    )


def _inspect_masks(dataset: MaskDataset, sheet_path: Path) -> Inspection:
    """Count the pixels of each class in `dataset`, and draw overlays to `sheet_path`."""
    check_output_file(sheet_path, overwrite=True, inputs=dataset.list_files())
    dataset, pixel_counts = check_mask_dataset(dataset)
    thumbnails = [
        draw_thumbnail(
            read_image(Path(dataset.items[index].image)),
            dataset.read_labels(index),
            dataset.classes,
        )
        for index in get_uniform_indices(len(dataset), THUMBNAIL_COUNT)
    ]
    write_image(sheet_path, tile_images(thumbnails))
    images = dataset.get_images()
    percentages = 100 * pixel_counts.sum(0) / images.sizes.prod(1).sum()
    return Inspection(
        source=dataset.source,
        format=dataset.format,
        images=len(dataset),
        empty_images=int((~pixel_counts.any(1)).sum()),
        sizes=count_frequent_sizes(images.sizes.tolist()),
        classes={
            name: {"images": int(np.count_nonzero(counts)), "pixel_percent": float(percentage)}
            for name, counts, percentage in zip(
                dataset.classes, pixel_counts.T, percentages, strict=True
            )
        },
        choices={},
        problems=list(dataset.problems),
        sheet=str(sheet_path),
    )


def _compute_class_statistics(dataset: Dataset) -> dict[str, dict[str, float | None]]:
    is_in_pixels = (dataset.sizes != UNIT_SIZE).any(1)[dataset.image_indices]
    heights = dataset.boxes[:, 3] - dataset.boxes[:, 1]
    statistics: dict[str, dict[str, float | None]] = {}
    for label, name in *enumerate(dataset.classes), (ANY_CLASS, ANY_CLASS_NAME):
        class_mask = dataset.labels == label
        if label == ANY_CLASS and not class_mask.any():
            continue
        object_heights = heights[class_mask & ~dataset.ignored & is_in_pixels]
        statistics[name] = {
            "boxes": int((class_mask & ~dataset.ignored).sum()),
            "ignored": int((class_mask & dataset.ignored).sum()),
            "median_height": float(np.median(object_heights)) if len(object_heights) else None,
        }
    return statistics


def _describe_problems(objects: Dataset, image_errors: dict[int, str]) -> list[str]:
    """Report missing, unreadable and duplicate images, and duplicate boxes.

    `image_errors` maps an image's index to its error message.
    """
    files = objects.files  # sorted, so duplicates are adjacent
    missing_indices = {index for index in image_errors if not Path(files[index]).exists()}
    box_rows = np.column_stack([objects.image_indices, objects.labels, objects.boxes])
    box_rows = box_rows[np.lexsort(box_rows.T)]
    is_duplicate = (box_rows[1:] == box_rows[:-1]).all(1)
    examples_by_problem = {
        "images are missing": files[sorted(missing_indices)],
        "images are unusable": [
            message for index, message in image_errors.items() if index not in missing_indices
        ],
        "images are listed twice": files[1:][files[1:] == files[:-1]],
        "boxes repeat another": files[box_rows[1:][is_duplicate, 0].astype(int)],
    }
    return [
        f"{len(examples)} {problem}, such as {examples[0]}"
        for problem, examples in examples_by_problem.items()
        if len(examples)
    ]


def _select_sample_indices(dataset: Dataset, readable_indices: NDArray[np.int64]) -> list[int]:
    """Sample `readable_indices` uniformly, from the images that have boxes if there are any."""
    labelled_indices = np.intersect1d(readable_indices, dataset.image_indices)
    candidates = labelled_indices if len(labelled_indices) else readable_indices
    return subsample_uniformly(candidates, THUMBNAIL_COUNT).tolist()
