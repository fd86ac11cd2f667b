"""Strong-weak distribution alignment (Saito, Ushiku, Harada and Saenko 2019)."""

from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from vda.core.adversarial import Discriminator, compute_domain_loss, reverse_gradient
from vda.detection.detectors.base import Detector
from vda.detection.methods.base import (
    Batch,
    Method,
    MethodOptions,
    SourceBatch,
    compute_masked_image_means,
    get_feature_vectors,
)

SCENE_FEATURE_SIZE = 128  # channels of the pooled input of the global discriminator (empirical)


class StrongWeakOptions(MethodOptions):
    """ADAPT.STRONG_WEAK. docs/methods.md describes the keys."""

    weight: PositiveFloat = 0.1
    gamma: NonNegativeFloat = 5.0  # the focal loss's exponent

    def build(self, detector: Detector) -> Method:
        return StrongWeak(self, detector)


class StrongWeak(Method):
    """Aligns local texture strongly, and global scene features only where they are similar.

    The local discriminator classifies every cell of the finest feature map with a least-squares
    loss. The global one classifies the pooled coarsest map with a focal loss, which down-weights
    images whose domain is easy to classify.

    Departures from the paper: the maps are pyramid levels rather than backbone stages. The context
    vector is omitted, since it would add the discriminators to the deployed detector.
    """

    def __init__(self, options: StrongWeakOptions, detector: Detector) -> None:
        super().__init__()
        self.gamma = options.gamma
        local_channels = detector.feature_channels[0]
        global_channels = detector.feature_channels[-1]
        self.local_discriminator = Discriminator(local_channels, local_channels, depth=2)
        self.scene_encoder = nn.Sequential(
            nn.Linear(global_channels, SCENE_FEATURE_SIZE), nn.ReLU()
        )
        self.global_discriminator = Discriminator(SCENE_FEATURE_SIZE, SCENE_FEATURE_SIZE, depth=1)

    def forward(self, source: SourceBatch, target: Batch, teacher: Detector) -> dict[str, Tensor]:
        loss_functions = {"local": self._compute_local_loss, "global": self._compute_global_loss}
        return {
            name: (compute_loss(source, is_target=False) + compute_loss(target, is_target=True)) / 2
            for name, compute_loss in loss_functions.items()
        }

    def _compute_local_loss(self, batch: Batch, is_target: bool) -> Tensor:
        vectors, valid_mask = get_feature_vectors(batch.features, 0)
        logits = self.local_discriminator(reverse_gradient(vectors))
        cell_losses = compute_domain_loss(logits, is_target, "least_squares")
        return compute_masked_image_means(cell_losses, valid_mask).mean()

    def _compute_global_loss(self, batch: Batch, is_target: bool) -> Tensor:
        vectors, valid_mask = get_feature_vectors(batch.features, -1)
        encoded_vectors = self.scene_encoder(reverse_gradient(vectors))
        scene_features = compute_masked_image_means(encoded_vectors, valid_mask)
        logits = self.global_discriminator(scene_features)
        return compute_domain_loss(logits, is_target, "focal", self.gamma).mean()
