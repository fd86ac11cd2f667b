"""The benchmark's baseline: a mean-teacher training step that uses only stock torchvision."""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torchvision.io import decode_image
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.transforms import v2

LabelledImage = tuple[Path, Tensor]  # an image file and its (N, 4) boxes, all of one class

# As in configs/speed/r50_fpn_mean_teacher.yaml.
IMAGE_HEIGHT, IMAGE_WIDTH = 375, 1242
IMAGES_PER_DOMAIN = 2

# Typical values. The step is timed, not evaluated.
LEARNING_RATE = 1e-4
EMA_DECAY = 0.99
PSEUDO_LABEL_THRESHOLD = 0.8
STRONG_AUGMENTATION = v2.Compose(
    [
        v2.ColorJitter(0.4, 0.4, 0.4, 0.1),
        v2.RandomGrayscale(0.2),
        v2.RandomApply([v2.GaussianBlur(7)], 0.3),
        v2.RandomErasing(0.3),
    ]
)


def run_stock_steps(
    weights: Mapping[str, Tensor],
    source: Sequence[LabelledImage],
    target: Sequence[Path],
    device: torch.device,
    autocast_dtype: torch.dtype | None,
) -> Iterator[None]:
    """Train a Faster R-CNN R50-FPN indefinitely, yielding after each step.

    Args:
        weights: The initial state dict, for one object class.
        source: The labelled source images.
        target: The unlabelled target image files.
        device: The device to train on.
        autocast_dtype: Enables autocast and channels-last. None trains in float32.
    """
    backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None, trainable_layers=3)
    student = FasterRCNN(backbone, num_classes=2, min_size=IMAGE_HEIGHT, max_size=IMAGE_WIDTH)
    student.load_state_dict(weights)
    del weights  # so that they do not count towards peak memory
    memory_format = torch.channels_last if autocast_dtype else torch.contiguous_format
    student.to(device, memory_format=memory_format)
    teacher = copy.deepcopy(student).eval().requires_grad_(False)
    parameters = [parameter for parameter in student.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, LEARNING_RATE)
    update_ema = get_ema_multi_avg_fn(EMA_DECAY)

    def load_image(path: Path) -> Tensor:
        return decode_image(str(path), "RGB").to(device) / 255

    def build_targets(boxes: Tensor) -> dict[str, Tensor]:
        boxes = boxes.to(device, torch.float32)
        boxes = boxes[(boxes[:, 2:] > boxes[:, :2]).all(1)]  # rounding can leave empty boxes
        return {"boxes": boxes, "labels": torch.ones(len(boxes), device=device).long()}

    pairs = zip(itertools.cycle(source), itertools.cycle(target))
    while True:
        source_batch, target_files = zip(*itertools.islice(pairs, IMAGES_PER_DOMAIN), strict=True)
        target_images = [load_image(path) for path in target_files]
        with torch.autocast(device.type, autocast_dtype, enabled=autocast_dtype is not None):
            with torch.no_grad():
                pseudo_labels = [
                    build_targets(output["boxes"][output["scores"] >= PSEUDO_LABEL_THRESHOLD])
                    for output in teacher(target_images)
                ]
            source_losses = student(
                [STRONG_AUGMENTATION(load_image(path)) for path, _ in source_batch],
                [build_targets(boxes) for _, boxes in source_batch],
            )
            target_losses = student(
                [STRONG_AUGMENTATION(image) for image in target_images], pseudo_labels
            )
        torch.stack([*source_losses.values(), *target_losses.values()]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        update_ema(list(teacher.parameters()), list(student.parameters()), 0)
        yield
