"""The training objective of a segmentation model, and the batches that it receives."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vda.data.batches import ImageBatch, copy_to_device
from vda.data.segmentation.encoding import IGNORE_INDEX
from vda.engine.adaptation import AdaptationObjective, BatchSchedule, synchronize_statistics
from vda.segmentation.config import TrainConfig
from vda.segmentation.losses import compute_class_weights, compute_segmentation_loss
from vda.segmentation.methods.base import AdaptationBatch, Inputs, concatenate_inputs
from vda.segmentation.models.base import Encoder, Segmenter, convert_images
from vda.segmentation.training.sampling import Crops, SamplerMixture


class LoadedBatch(NamedTuple):
    """The inputs of one forward pass."""

    source: Crops
    target: Crops | None  # None during burn-in


@dataclass(frozen=True)
class SegmentationBatchLoader:
    """Maps the index of a forward pass to this process's samples of `source` and `target`."""

    source: SamplerMixture
    target: SamplerMixture | None
    schedule: BatchSchedule

    def __call__(self, pass_index: int) -> LoadedBatch:
        source_range, target_range = self.schedule.get_sample_ranges(pass_index)
        source = self.source.load_batch(source_range.start, len(source_range))
        if not target_range:
            return LoadedBatch(source, None)
        assert self.target is not None
        return LoadedBatch(source, self.target.load_batch(target_range.start, len(target_range)))


class SegmentationObjective(AdaptationObjective[Segmenter]):
    """The supervised loss on the source, plus each method's losses after burn-in.

    All images of a pass go through the student together, so batch norm sees both domains, as its
    running statistics do.

    Args:
        student: The model to train. Its EMA, `average.model`, is the methods' teacher.
        config: The run's settings.
        class_frequencies: The (C,) fraction of each class among the source crops' pixels.
        encoder: Replaces the student's frozen backbone.

    Attributes:
        is_distributed: Whether every process of the group trains this objective.
    """

    class_frequencies: Tensor

    def __init__(
        self,
        student: Segmenter,
        config: TrainConfig,
        class_frequencies: Tensor,
        encoder: Encoder | None = None,
    ) -> None:
        shared_modules = [student.get_backbone()] if student.has_frozen_backbone else []
        super().__init__(student.train(), config.solver, config.burn_in_steps, shared_modules)
        self.config = config
        self.student = student
        self.encoder = encoder
        self.is_distributed = True
        self.methods = {
            name: options.build(len(student.classes))
            for name, options in config.adapt.methods.items()
        }
        self.method_weights = nn.ModuleDict(self.methods)
        self.register_buffer("class_frequencies", class_frequencies, persistent=False)

    def get_lr_multipliers(self, step: int) -> dict[nn.Module, float]:
        return {
            self.student.get_backbone(): self.config.model.backbone.lr_multiplier,
            nn.ModuleList([*self.student.list_heads(), self.method_weights]): 1,
        }

    def convert_burn_in_state(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Take the models from `state`. The methods keep their initial weights."""
        return {
            key: initial_value if key.startswith("method_weights.") else state[key]
            for key, initial_value in self.state_dict().items()
        }

    def forward(self, batch: LoadedBatch, step: int) -> dict[str, Tensor]:
        """Return the supervised loss, and each method's weighted losses as `METHOD/LOSS`."""
        source, labels = self._prepare_crops(batch.source)
        requests = {}
        if batch.target is not None:
            target, target_labels = self._prepare_crops(batch.target)
            adaptation_batch = AdaptationBatch(
                source,
                labels,
                target,
                target_labels if self.config.adapt.labeller else None,
                target_labels == IGNORE_INDEX,
                self.average.model,
                self.class_frequencies,
            )
            requests = {name: method(adaptation_batch) for name, method in self.methods.items()}
        batches = [source, *(inputs for inputs, _ in requests.values())]
        pixels, features = concatenate_inputs(batches)
        sizes = torch.full((len(pixels), 2), pixels.shape[-1], device=pixels.device)
        logits = self.student(self.config.input(ImageBatch(pixels, sizes)).pixels, features)
        source_logits, *method_logits = logits.split([len(inputs.pixels) for inputs in batches])

        options = self.config.loss
        class_weights = compute_class_weights(self.class_frequencies, options.class_balance)
        losses = {
            "segmentation": compute_segmentation_loss(
                source_logits, labels, class_weights, options.jaccard
            )
        }
        for (name, (_, compute_losses)), logits in zip(
            requests.items(), method_logits, strict=True
        ):
            weight = self.config.adapt.methods[name].weight
            for loss_name, loss in compute_losses(logits, source_logits).items():
                losses[f"{name}/{loss_name}"] = weight * loss
        return losses

    def after_step(self, step: int) -> None:
        """Synchronize batch-norm statistics, and update the EMA."""
        if self.is_distributed:
            synchronize_statistics(self.student)
        self.average.update(self.student, step)

    def get_statistics(self) -> dict[str, Tensor]:
        """Return the methods' statistics as `METHOD/STATISTIC`."""
        return {
            f"{name}/{key}": value
            for name, method in self.methods.items()
            for key, value in method.statistics.items()
        }

    def _prepare_crops(self, crops: Crops) -> tuple[Inputs, Tensor]:
        """Return the inputs and the labels of `crops` on the student's device."""
        device = self.student.device
        features = self.encoder(crops.images.cpu()) if self.encoder else None
        inputs = Inputs(convert_images(crops.images, device), features)
        return inputs, copy_to_device(crops.labels, device)
