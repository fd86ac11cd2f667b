"""The teacher of `OnlineLearner`: the input search and the pseudo-labels of each clip."""

from collections.abc import Sequence

from vda.core.subsampling import subsample_by_stride
from vda.data.frames import Frame
from vda.data.images import ImageArray
from vda.detection.detectors.base import Detector
from vda.detection.predictor import Prediction
from vda.detection.pseudo_labels.thresholds import TrackThresholds
from vda.detection.pseudo_labels.types import PseudoLabeledFrame
from vda.video.compute_budget import IncrementalTask
from vda.video.input_adaptation import IDENTITY, InputAdaptation
from vda.video.input_search import MIN_SCORE, SEARCH_COST_PER_IMAGE
from vda.video.pipeline import CameraPipeline
from vda.video.teacher import list_ensemble_adaptations

# All values are empirical.
PROBE_IMAGE_COUNT = 3
MIN_SEARCH_BUDGET = 10.0  # reference seconds, so that a cheap model can try larger scales
MIN_TOP_SCORE = 0.5  # a clip on which the teacher scores lower is skipped as empty
LABELLING_COST_PER_FRAME = 0.01  # reference seconds for tracking and background subtraction


class OnlineTeacher:
    """Pseudo-labels clips of one appearance of a camera. After drift, a new one is needed.

    Args:
        pipeline: The stream's pipeline.
        frame_rate: The source's nominal frames per second.
        images: The probe images of the search.
        view_scores: The result of the search.

    Attributes:
        adaptation: The selected adaptation without training.
    """

    def __init__(
        self,
        pipeline: CameraPipeline,
        frame_rate: float,
        images: Sequence[ImageArray],
        view_scores: dict[InputAdaptation, float],
    ) -> None:
        self._pipeline, self._frame_rate = pipeline, frame_rate
        self.images, self.view_scores = images, view_scores
        self.adaptation = next(iter(view_scores))
        self._view = pipeline.create_view(list_ensemble_adaptations(view_scores)[0], images)
        self._thresholds = TrackThresholds(0, 0, 0)

    @classmethod
    def search(
        cls, pipeline: CameraPipeline, frame_rate: float, key_frames: Sequence[Frame]
    ) -> IncrementalTask["OnlineTeacher"]:
        """Search the input adaptations on some of `key_frames`, and return the best teacher."""
        images = [frame.picture for frame in subsample_by_stride(key_frames, PROBE_IMAGE_COUNT)]
        budget = SEARCH_COST_PER_IMAGE * len(images) * pipeline.inference_cost
        scores = yield from pipeline.search_input(images, max(budget, MIN_SEARCH_BUDGET))
        return cls(pipeline, frame_rate, images, scores)

    @property
    def is_conclusive(self) -> bool:
        """False if the search ran on an empty scene, on which all adaptations score about 0."""
        return len(self.view_scores) == 1 or self.view_scores[self.adaptation] > MIN_SCORE

    @property
    def is_original(self) -> bool:
        """Whether the teacher is the unchanged original alone."""
        return self.adaptation == IDENTITY and not self._pipeline.has_other_teachers

    @property
    def corrected(self) -> Detector:
        """The original with `adaptation`. It must be a `Detector`."""
        model = self._view.predictor  # denoising, by which the view may differ, is not in the model
        assert isinstance(model, Detector)
        return model

    def predict(self, key_frames: Sequence[Frame]) -> IncrementalTask[list[Prediction]]:
        """Run the teachers on `key_frames`."""
        return self._pipeline.run_teachers([(self._view, True)], key_frames)

    def label_clip(
        self,
        frames: Sequence[Frame],
        predictions: dict[int, Prediction],
        background_frames: Sequence[Frame],
    ) -> IncrementalTask[list[PseudoLabeledFrame]]:
        """Pseudo-label `frames`, or return [] if the scene is empty.

        Args:
            frames: The clip.
            predictions: The detections on its key frames, by frame number.
            background_frames: Frames for the background model. Only those before the clip count.
        """
        pipeline, pseudo_labels = self._pipeline, []
        detections = pipeline.select_adapted(Prediction.concatenate(predictions.values()))
        if detections.scores.max(initial=0) >= MIN_TOP_SCORE:
            # The thresholds never fall, so that an empty scene does not turn clutter into objects.
            thresholds = pipeline.calibrate_thresholds([*predictions.values()])
            self._thresholds = max(self._thresholds, thresholds)
            images = [row.picture for row in background_frames if row.number < frames[0].number]
            images += [frame.picture for frame in frames if frame.number in predictions]
            pseudo_labels = pipeline.generate_pseudo_labels(
                frames, predictions, self._frame_rate, self._thresholds, images
            )
        yield LABELLING_COST_PER_FRAME * len(frames)
        return pseudo_labels
