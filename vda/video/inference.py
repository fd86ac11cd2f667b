"""How a stream runs its serving model."""

from collections.abc import Sequence

from vda.data.images import ImageArray
from vda.detection.predictor import Prediction, Predictor
from vda.engine.acceleration.onnx_runtime import assume_serving
from vda.video.admission import AdmissionGate


class Inference:
    """Runs models, whose weights must never change, in the calling thread.

    Attributes:
        gate: It admits live frames, before they are passed to `predict`.
    """

    def __init__(self) -> None:
        self.gate = AdmissionGate()

    def predict(self, model: Predictor, image: ImageArray) -> Prediction:
        """Return the prediction of `model` on the (H, W, 3) RGB `image`."""
        return self.predict_batch(model, [image])[0]

    def predict_batch(self, model: Predictor, images: Sequence[ImageArray]) -> list[Prediction]:
        """Return the predictions of `model` on `images`."""
        with assume_serving():
            return [*model.predict(images)]

    def warm_up(self, model: Predictor, image: ImageArray) -> None:
        """Do the one-time work of `model` on images like `image`, before it starts to serve."""
        self.predict_batch(model, [image])
