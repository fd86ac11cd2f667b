"""An independent labeller: a frozen DINOv2 with a decoder that is trained on the source.

It follows DINO Teacher (Lavoie et al. 2025), which labels boxes. It runs only once on each target
image, so it can afford a larger backbone and a higher resolution than the student's.
"""

import logging
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch

from vda.core.subsampling import get_uniform_indices
from vda.data.documents import read_bytes
from vda.data.images import ImageArray, read_image
from vda.data.segmentation.class_tables import write_class_file
from vda.data.segmentation.dataset import MaskDataset, MaskedImage
from vda.data.segmentation.encoding import LabelMap, MaskEncoding, write_label_map
from vda.engine import distributed
from vda.engine.trainer import DivergenceError
from vda.logs import create_progress_bar
from vda.segmentation.config import AdaptOptions, BackboneOptions, LabellerOptions, TrainConfig
from vda.segmentation.methods.refinement import refine_probabilities
from vda.segmentation.models.base import (
    Encoder,
    Segmenter,
    convert_images,
    resize_image,
    resize_maps,
)
from vda.segmentation.models.decoder import DecoderOptions
from vda.segmentation.models.upsampling import convert_to_labels
from vda.segmentation.output_names import list_output_names
from vda.segmentation.training.build import build_trainer
from vda.segmentation.training.datasets import RunDatasets
from vda.segmentation.training.objective import SegmentationObjective

log = logging.getLogger(__name__)

REFINEMENT_STRIDE = 2  # relative to the student's input


def label_target(
    config: TrainConfig,
    datasets: RunDatasets,
    student: Segmenter,
    directory: Path,
    temporary_directory: Path,
) -> MaskDataset:
    """Return the labeller's pseudo-labels of the target images. Every process must call this.

    Args:
        config: The run's settings, with ADAPT.LABELLER.
        datasets: The run's datasets.
        student: Provides the image size.
        directory: Receives masks/ and classes.txt. The masks of an interrupted run are reused.
        temporary_directory: Replaces `directory` in other processes, which may not share a disk.
    """
    options, all_files = config.adapt.labeller, datasets.target_files
    assert options is not None
    indices = get_uniform_indices(len(all_files), options.images or len(all_files))
    files = list(dict.fromkeys(all_files[index] for index in indices))
    is_main_process = distributed.get_rank() == 0
    mask_directory = (directory if is_main_process else temporary_directory) / "masks"
    paths = [mask_directory / f"{name}.png" for name in list_output_names(files)]
    missing = {file: path for file, path in zip(files, paths, strict=True) if not path.exists()}
    if is_main_process and missing:
        labeller, encoder = train_labeller(config, datasets, student)
        write_class_file(directory / "classes.txt", datasets.classes)
        with create_progress_bar("labelling", "image", len(missing)) as progress_bar:
            for file, path in missing.items():
                write_label_map(
                    path, label_image(labeller, read_image(Path(file)), options, encoder)
                )
                progress_bar.update()
    if distributed.get_world_size() > 1:
        contents = distributed.broadcast_object(is_main_process and [*map(read_bytes, paths)])
        for path, content in zip(paths, contents, strict=True) if not is_main_process else ():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    encoding = MaskEncoding("the labeller", dict(enumerate(datasets.classes)))
    items = (
        MaskedImage(file, str(path), encoding) for file, path in zip(files, paths, strict=True)
    )
    return MaskDataset(str(directory), tuple(items), datasets.classes)


def train_labeller(
    config: TrainConfig, datasets: RunDatasets, student: Segmenter
) -> tuple[Segmenter, Encoder | None]:
    """Return the trained labeller of `config`, at the image size of `student`, and its encoder."""
    options, resize = config.adapt.labeller, student.preprocessing.resize
    assert options is not None
    model_updates = {
        "weights": "",
        "backbone": BackboneOptions(name=options.backbone),
        "decoder": DecoderOptions(dropout=options.dropout),
    }
    solver_updates = {"max_iter": options.steps, "base_lr": options.base_lr, "optimizer": "adamw"}
    sizes = {"min_size": resize.min_size, "max_size": resize.max_size}
    labeller_config = config.model_copy(
        update={
            "model": config.model.model_copy(update=model_updates),
            "solver": config.solver.model_copy(update=solver_updates),
            "input": config.input.model_copy(update=sizes),
            "adapt": AdaptOptions(real_labels=config.adapt.real_labels),
        }
    )
    trainer = build_trainer(labeller_config, replace(datasets, targets=[]), single_process=True)
    with create_progress_bar("training the labeller", "step", options.steps) as progress_bar:
        for metrics in trainer.iterate_steps():
            progress_bar.update()
            loss = metrics["loss/total"]
    if not loss.isfinite():
        raise DivergenceError("The labeller diverged. Try a lower ADAPT.LABELLER.BASE_LR.")
    objective = cast(SegmentationObjective, trainer.objective)
    return objective.average.model, objective.encoder


def label_image(
    labeller: Segmenter, image: ImageArray, options: LabellerOptions, encoder: Encoder | None
) -> LabelMap:
    """Return the labels of `image` from the mean logits at `options.zooms`, refined by colour."""
    image_size = image.shape[1], len(image)
    width, height = (side // REFINEMENT_STRIDE for side in labeller.compute_input_size(*image_size))
    logits = [
        resize_maps(labeller.predict_logits(image, zoom, encoder)[None], (height, width))
        for zoom in options.zooms
    ]
    probabilities = torch.cat(logits).mean(0).softmax(0).contiguous()
    pixels = convert_images(resize_image(image, width, height)[None], labeller.device)[0]
    probabilities = refine_probabilities(probabilities, pixels, options.refinement_steps)
    return convert_to_labels(probabilities, *image_size)
