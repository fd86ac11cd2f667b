"""The learners of several cameras, in this process."""

from collections.abc import Hashable

from vda.video.camera_models import ModelCache
from vda.video.learner_messages import RoundRequest, StepResult
from vda.video.online_learner import OnlineLearner
from vda.video.online_student import OnlineStudent


class LearnerPool:
    """A `LearnerHost` that creates a camera's learner on its first round, from `model_cache`."""

    def __init__(self, model_cache: ModelCache) -> None:
        self._model_cache = model_cache
        self._learners: dict[int, OnlineLearner] = {}
        self._shared_students: dict[Hashable, OnlineStudent] = {}

    def run_step(self, camera_id: int, request: RoundRequest | None) -> StepResult:
        if request:
            if camera_id not in self._learners:
                self._learners[camera_id] = self._create_learner(request)
            self._learners[camera_id].start_round(request)
        return self._learners[camera_id].run_step()

    def suspend(self, camera_id: int) -> None:
        if camera_id in self._learners:
            self._learners[camera_id].suspend()

    def remove(self, camera_id: int) -> None:
        """Delete the learner of a camera that has finished."""
        self._learners.pop(camera_id, None)

    def _create_learner(self, request: RoundRequest) -> OnlineLearner:
        options, student = request.options, OnlineStudent()
        models = self._model_cache.load_models(options)
        if options.shared_model:
            key = options.model, models.original.classes
            student = self._shared_students.setdefault(key, OnlineStudent(is_shared=True))
        return OnlineLearner(models, student, request)
