"""Choosing the real images on which an exported graph is verified."""

from contextlib import closing
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from vda.data.frames import open_source
from vda.data.images import ImageArray, list_images, read_image
from vda.detection.review_set import IMAGE_DIRECTORY_NAME
from vda.errors import UserError, refuse_url

IMAGE_COUNT = 3
# A portrait, a building and a flower, as (package, path). vda's dependencies install them.
SAMPLE_PHOTOGRAPHS = (
    ("matplotlib", "mpl-data/sample_data/grace_hopper.jpg"),
    ("sklearn", "datasets/images/china.jpg"),
    ("sklearn", "datasets/images/flower.jpg"),
)


class CheckImages(NamedTuple):
    """At most `IMAGE_COUNT` images for `verify_graph`."""

    images: list[ImageArray]
    source: str  # for messages
    is_default: bool  # false if the user named `source`


def read_check_images(input: str | Path, model: str | Path) -> CheckImages:
    """Return evenly spaced images of `input`: an image, a directory, a dataset or a video.

    If `input` is empty, they come from the review set of the `vda adapt` run that `model` is or
    belongs to, and otherwise from `SAMPLE_PHOTOGRAPHS`.
    """
    if input:
        refuse_url(input, "an image, a directory of images or a video file")
        return CheckImages(_read_spaced_frames(input), str(input), is_default=False)
    path = Path(model).expanduser()
    run_directory = path.parent if path.name == "model" else path
    review_directory = run_directory / "review" / IMAGE_DIRECTORY_NAME
    if review_directory.is_dir() and list_images(review_directory)[0]:
        images = _read_spaced_frames(review_directory)
        return CheckImages(images, str(review_directory), is_default=True)
    images = [read_image(Path(str(files(package) / name))) for package, name in SAMPLE_PHOTOGRAPHS]
    return CheckImages(images, "the sample photographs", is_default=True)


def _read_spaced_frames(input: str | Path) -> list[ImageArray]:
    source = open_source(input)
    if source.count is None:
        raise UserError(f"--check-images {source.name}: expected files, not a live source")
    frame_numbers = range(1, source.count + 1, max(1, source.count // IMAGE_COUNT))
    with closing(source.frames(frame_numbers[:IMAGE_COUNT])) as frames:
        images = [frame.picture for frame in frames]
    if not images:
        raise UserError(f"--check-images {source.name}: has no readable image")
    return images
