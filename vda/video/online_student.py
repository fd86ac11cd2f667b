"""The student of `OnlineLearner`, with its replay buffer. Several cameras may share one."""

import copy
from collections.abc import Hashable, Sequence

from vda.detection.detectors.base import Detector
from vda.detection.pseudo_labels.types import PseudoLabeledFrame
from vda.video.compute_budget import IncrementalTask
from vda.video.pipeline import CameraPipeline
from vda.video.replay_buffer import ReplayBuffer
from vda.video.student_batches import TrainingSet
from vda.video.student_trainer import StudentTrainer
from vda.video.validation import count_tracks

# Both values are empirical.
ROUND_TRAINING_BUDGET = 25.0  # reference seconds
MAX_ROUND_EPOCHS = 8  # in forward passes over one clip; it limits the budget of a cheap model


class OnlineStudent:
    """A model that trains a round at a time.

    Args:
        is_shared: Whether several cameras train it. They then validate the same snapshots, so
            those that accept one serve it from one copy of the weights.

    Attributes:
        initial_model: The last accepted model, from which a restarted student starts.
        track_count: The tracks in the clips that it has received.
    """

    def __init__(self, is_shared: bool = False) -> None:
        self.is_shared = is_shared
        self.initial_model: Detector | None = None
        self.track_count = 0
        self._replay_buffer = ReplayBuffer()
        self._trainer: StudentTrainer | None = None
        self._snapshot: Detector | None = None  # of a shared or a suspended student
        self._snapshot_cameras: set[Hashable] = set()  # those that have validated `_snapshot`

    @property
    def exists(self) -> bool:
        """Whether there are trained weights to validate."""
        return self._trainer is not None or self._snapshot is not None

    def get_candidate(self, camera: Hashable) -> Detector:
        """Return the weights for `camera` to validate, which `freeze_candidate` can keep."""
        if self._trainer and not self.is_shared:
            return self._trainer.ema_model
        if self._trainer and (self._snapshot is None or camera in self._snapshot_cameras):
            self._snapshot, self._snapshot_cameras = copy.deepcopy(self._trainer.ema_model), set()
        self._snapshot_cameras.add(camera)
        assert self._snapshot is not None
        return self._snapshot

    def freeze_candidate(self, candidate: Detector) -> Detector:
        """Return a copy of `candidate` that further training does not change."""
        is_frozen = candidate is self._snapshot
        self.initial_model = candidate.share_weights() if is_frozen else copy.deepcopy(candidate)
        return self.initial_model

    def add_clip(self, pseudo_labels: list[PseudoLabeledFrame], labels: Sequence[int]) -> None:
        """Add `pseudo_labels` to the replay buffer, and count their tracks of `labels`."""
        self._replay_buffer.add(pseudo_labels)
        self.track_count += count_tracks(pseudo_labels, labels)

    def train_round(
        self, pipeline: CameraPipeline, clip_length: int, default_model: Detector | None
    ) -> IncrementalTask[bool]:
        """Train for one round's budget. False means divergence.

        Args:
            pipeline: It creates the student and its trainer.
            clip_length: The number of frames that this round has added.
            default_model: What to start from if no model has been accepted; see `create_student`.
        """
        if (trainer := self._trainer) is None:
            training_set = TrainingSet(pipeline.classes, self._replay_buffer.frames)
            initial_model = self._snapshot or self.initial_model or default_model
            student = pipeline.create_student(training_set, initial_model)
            trainer = self._trainer = pipeline.create_trainer(student, training_set)
            self._snapshot = None
        epoch_limit = MAX_ROUND_EPOCHS * clip_length * trainer.inference_cost
        budget = min(ROUND_TRAINING_BUDGET, epoch_limit) * pipeline.options.recipe.effort
        return (yield from trainer.train_incrementally(budget))

    def discard_weights(self) -> None:
        """Make the next round start again from `initial_model`."""
        self._trainer = self._snapshot = None

    def discard_clips(self) -> None:
        """Discard the replay buffer, and the weights that were trained on it."""
        self.discard_weights()
        self._replay_buffer, self.track_count = ReplayBuffer(), 0

    def suspend(self) -> None:
        """Free the replay buffer and the optimizer. The next round continues from the weights."""
        if self._trainer:
            self._snapshot, self._trainer = self._trainer.ema_model, None
        self._replay_buffer = ReplayBuffer()
