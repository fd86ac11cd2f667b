"""Domain Adaptive Faster R-CNN (Chen, Li, Sakaridis, Dai and Van Gool 2018)."""

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from vda.core.adversarial import Discriminator, compute_domain_loss, reverse_gradient
from vda.data.dataset import Dataset
from vda.data.sampling import ImageSampler
from vda.detection.detectors.base import Detector
from vda.detection.methods.base import (
    VARIANCE_EPSILON,
    Batch,
    Method,
    MethodOptions,
    RunContext,
    SourceBatch,
    compute_masked_image_means,
    get_feature_vectors,
)
from vda.detection.pseudo_labels.rounds import load_or_generate_pseudo_labels, predict_dataset
from vda.detection.pseudo_labels.thresholds import threshold_pseudo_labels
from vda.detection.pseudo_labels.tta import convert_predictions_to_dataset

MAX_CROPPED_IMAGES = 1000  # target images that are used if INPUT.CROP is set (empirical)


class DAFasterOptions(MethodOptions):
    """ADAPT.DA_FASTER. docs/methods.md describes the keys."""

    weight: PositiveFloat = 0.3  # lambda, empirical; the paper has 0.1
    reversal: PositiveFloat = 1.0  # the scale of the reversed gradient

    def build(self, detector: Detector) -> Method:
        return DAFaster(self, detector)


class DAFaster(Method):
    """Adversarial alignment of feature-map cells (image level) and proposals (instance level).

    Both domain discriminators follow a gradient reversal layer. The consistency loss is the L1
    distance between a proposal's domain probability and the mean over its image's cells. Its
    gradient is not reversed, so the detector and the discriminators all minimize it.

    Departures from the paper: it has one feature map, whereas here every pyramid level has a
    discriminator. Losses are means, not sums. Both domains use their top-scoring proposals, since
    sampling the source's by label would reveal the domain. Both domains' features are
    standardized together; standardizing each vector would hide the loss of contrast in fog.
    """

    def __init__(self, options: DAFasterOptions, detector: Detector) -> None:
        super().__init__()
        self.reversal_scale = options.reversal
        self.image_discriminators = nn.ModuleList(
            Discriminator(channels, channels, depth=1, standardize=False)
            for channels in detector.feature_channels
        )
        size = detector.box_feature_size
        self.instance_discriminator = Discriminator(size, size, depth=2, standardize=False)
        self.target_sampler: ImageSampler | None = None

    def prepare(self, context: RunContext) -> None:
        self.context = context

    def get_round_start_steps(self, first_step: int, end_step: int) -> list[int]:
        augmentation = self.context.source_sampler.augmentation
        return [first_step] if augmentation.crop and augmentation.crop_on_object else []

    def begin_round(self, start_step: int) -> None:
        """Position target crops on the teacher's detections, as source crops are on objects.

        Otherwise the discriminators tell the domains apart by their number of objects.
        """
        context, source_sampler = self.context, self.context.source_sampler
        target, classes = context.target.subsample(MAX_CROPPED_IMAGES), context.source.classes

        def find_objects() -> Dataset:
            predictions = predict_dataset(context.teacher, target, classes)
            detections = convert_predictions_to_dataset(target, classes, predictions)
            return threshold_pseudo_labels(detections)

        path = context.pseudo_label_directory / "crop_positions.json"
        objects = load_or_generate_pseudo_labels(path, find_objects, target, classes)
        self.target_sampler = ImageSampler(
            [objects], source_sampler.resize, source_sampler.augmentation, (context.seed, 1)
        )

    def get_target_sampler(self) -> ImageSampler | None:
        return self.target_sampler

    def forward(self, source: SourceBatch, target: Batch, teacher: Detector) -> dict[str, Tensor]:
        batches = source, target
        objects = [batch.object_features[:, :, None] for batch in batches]
        instance_loss, instance_probabilities = self._classify_domains(
            self.instance_discriminator,
            [(vectors, torch.ones_like(vectors[..., 0], dtype=torch.bool)) for vectors in objects],
        )
        image_losses, consistency_losses = [], []
        for level, discriminator in enumerate(self.image_discriminators):
            domains = [get_feature_vectors(batch.features, level) for batch in batches]
            image_loss, cell_probabilities = self._classify_domains(discriminator, domains)
            image_losses.append(image_loss)
            for (_, valid_mask), cells, instances in zip(
                domains, cell_probabilities, instance_probabilities, strict=True
            ):
                image_probabilities = compute_masked_image_means(cells, valid_mask)
                differences = instances[..., 0] - image_probabilities[:, None]
                consistency_losses.append(differences.abs().mean())
        return {
            "image": torch.stack(image_losses).mean(),
            "instance": instance_loss,
            "consistency": torch.stack(consistency_losses).mean(),
        }

    def _classify_domains(
        self, discriminator: nn.Module, domains: list[tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the adversarial loss, and each domain's (N, H, W) target probabilities.

        Args:
            discriminator: One of this method's discriminators.
            domains: The (N, H, W, C) vectors and (N, H, W) valid mask of the source and the target.
        """

        def compute_joint_mean(values: list[Tensor]) -> Tensor:
            means = map(compute_masked_image_means, values, (mask for _, mask in domains))
            return torch.stack([image_means.mean(0) for image_means in means]).mean(0)

        mean = compute_joint_mean([vectors for vectors, _ in domains])
        centred = [vectors - mean for vectors, _ in domains]
        variance = compute_joint_mean([vectors.square() for vectors in centred]).mean()
        inputs = [vectors * (variance + VARIANCE_EPSILON).rsqrt() for vectors in centred]
        losses = [
            compute_domain_loss(
                discriminator(reverse_gradient(vectors, self.reversal_scale)), is_target
            )
            for vectors, is_target in zip(inputs, (False, True), strict=True)
        ]
        return compute_joint_mean(losses), [discriminator(vectors).sigmoid() for vectors in inputs]
