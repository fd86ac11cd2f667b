"""`vda segment`: write the class mask of every image or video frame."""

import itertools
import logging
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, nullcontext, suppress
from pathlib import Path

from vda.data.formats import read_unlabelled
from vda.data.frames import ALL_FRAMES, FrameSource, open_video
from vda.data.images import ImageArray, UnreadableImageError, read_image, write_image
from vda.data.input_paths import resolve_input_paths
from vda.data.segmentation.class_tables import write_class_file
from vda.data.segmentation.encoding import write_label_map
from vda.data.segmentation.overlays import draw_overlay
from vda.detection.detect import select_image_indices
from vda.engine.device import Precision
from vda.errors import UserError
from vda.logs import create_progress_bar
from vda.outputs import OutputDirectory
from vda.segmentation.models import load_segmenter
from vda.segmentation.models.base import Segmenter
from vda.segmentation.onnx import OnnxSegmenter
from vda.segmentation.output_names import list_output_names

log = logging.getLogger(__name__)

# The manifest is rewritten whenever it grows, so this many images are added to it at once.
RESERVATION_SIZE = 1000

IndexedImages = Generator[tuple[int, ImageArray], None, None]


def segment(
    model: str | Path | Segmenter,
    input: str | Path,
    output: str | Path,
    frames: range = ALL_FRAMES,
    overlays: bool = False,
    device: str = "auto",
    precision: Precision = "auto",
    overwrite: bool = False,
) -> Path:
    """Segment images or a video.

    Args:
        model: A `Segmenter`, an ONNX file from `vda export`, or what `load_segmenter` accepts.
        input: Images, a dataset, a video file or a live stream. A live stream is read until the
            end of `frames`, or until Ctrl-C.
        output: The output directory. It receives classes.txt and masks/NAME.png, where NAME is an
            image's stem, or a frame's number in six digits.
        frames: The frame or image numbers to process, counting from 1.
        overlays: Whether to write overlays/NAME.jpg too.
        device: Passed to `load_segmenter`, unless `model` is a `Segmenter`.
        precision: As for `device`.
        overwrite: Whether to replace earlier results in `output`.

    Returns:
        The path of `output/masks`.
    """
    directory = OutputDirectory(output, resolve_input_paths([input]))
    class_file = directory.path / "classes.txt"
    mask_directory, overlay_directory = directory.path / "masks", directory.path / "overlays"
    earlier_results = [class_file, mask_directory, overlay_directory]
    directory.check_replaceable([class_file], overwrite, earlier_results)
    video = open_video(input)
    images, get_name, count = _open_frames(video, frames) if video else _open_images(input, frames)
    segmenter = model if isinstance(model, Segmenter) else _load_model(model, device, precision)

    def list_files(index: int) -> list[Path]:
        name = get_name(index)
        paths = mask_directory / f"{name}.png", overlay_directory / f"{name}.jpg"
        return [*paths[: 1 + overlays]]

    def list_reserved_files(first_index: int) -> list[Path]:
        indices = range(first_index, min(first_index + RESERVATION_SIZE, count or len(frames)))
        return [file for index in indices for file in list_files(index)]

    with (
        directory.lock(),
        closing(images),
        create_progress_bar("segmenting", "image", count) as progress_bar,
        # Ctrl-C is the normal way to end a live run.
        suppress(KeyboardInterrupt) if video and video.live else nullcontext(),
    ):
        if (first_image := next(images, None)) is None:
            raise UserError(f"{input}: --frames selects none of its frames")
        # Check again: another run may have finished while the model was loading.
        directory.check_replaceable(
            [class_file, *list_reserved_files(0)], overwrite, earlier_results
        )
        directory.remove(*earlier_results)
        write_class_file(class_file, segmenter.classes)
        reserved_count = 0
        for index, image in itertools.chain([first_image], images):
            if index >= reserved_count:
                reserved_files, reserved_count = (
                    list_reserved_files(index),
                    index + RESERVATION_SIZE,
                )
                directory.check_writable(*reserved_files)
                directory.record(*reserved_files)
            labels = segmenter.predict(image)
            mask_file, *overlay_files = list_files(index)
            write_label_map(mask_file, labels)
            for file in overlay_files:
                write_image(file, draw_overlay(image, labels, segmenter.classes))
            progress_bar.update()
    return mask_directory


def _load_model(model: str | Path, device: str, precision: Precision) -> Segmenter | OnnxSegmenter:
    if Path(model).suffix.lower() == ".onnx":
        return OnnxSegmenter(Path(model).expanduser(), device)
    return load_segmenter(model, device, precision)


def _open_frames(
    video: FrameSource, frames: range
) -> tuple[IndexedImages, Callable[[int], str], int | None]:
    """Return the `frames` of `video` with their indices, the name of an index, and their count."""

    def read_frames() -> IndexedImages:
        with closing(video.frames(frames)) as decoded_frames:
            for frame in decoded_frames:
                yield frames.index(frame.number), frame.picture

    count = video.count and len(range(frames.start, min(frames.stop, video.count + 1), frames.step))
    return read_frames(), lambda index: f"{frames[index]:06}", count


def _open_images(
    input: str | Path, frames: range
) -> tuple[IndexedImages, Callable[[int], str], int]:
    """Return the result of `_open_frames` for the images of the dataset `input`."""
    dataset = read_unlabelled(input)
    all_files, indices = dataset.files.tolist(), select_image_indices(dataset, frames)
    names = list_output_names(all_files)
    images = _read_images([all_files[index] for index in indices])
    return images, lambda position: names[indices[position]], len(indices)


def _read_images(files: Sequence[str]) -> IndexedImages:
    """Yield the index and image of each readable one of `files`, and warn about the others."""
    errors = []
    for index, file in enumerate(files):
        try:
            yield index, read_image(Path(file))
        except UnreadableImageError as error:
            errors.append(error)
    if len(errors) == len(files):
        raise errors[0]
    if errors:
        log.warning("Skipped %d unreadable images, such as %s", len(errors), errors[0])
