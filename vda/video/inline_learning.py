"""Learning between the frames of a recording, within a budget that makes it reproducible."""

from vda.data.images import ImageArray
from vda.detection.predictor import Predictor
from vda.engine.device import Runtime
from vda.video.compute_budget import estimate_inference_cost, get_budget_multiplier
from vda.video.image_size import limit_image_size
from vda.video.learner_pool import LearnerPool
from vda.video.model_selector import ModelSelector

# While a distilled model serves, each frame still adds this fraction of the original's cost.
MIN_BUDGET_FRACTION = 0.2  # empirical


class InlineLearning:
    """Spends on the learner of `selector`, in `pool`, as many FLOPs as detection takes."""

    def __init__(self, selector: ModelSelector, pool: LearnerPool) -> None:
        self._selector, self._pool, options = selector, pool, selector.options
        runtime = Runtime.choose(options.device, options.precision)
        self._multiplier = get_budget_multiplier(runtime) * options.recipe.effort
        self._min_fraction = MIN_BUDGET_FRACTION if options.is_distillation else 1
        self._budget_seconds = 0.0  # negative after a step that cost more than was left
        self._original_cost = self._serving_cost = 0.0
        self._serving: Predictor = selector.original  # the model of `_serving_cost`

    def spend_frame_budget(self, image: ImageArray) -> None:
        """Add the cost of detecting in `image` to the budget, and run steps until it is spent."""
        selector = self._selector
        if not self._original_cost:
            cost = estimate_inference_cost(selector.original, limit_image_size(image))
            self._original_cost = self._serving_cost = cost
        if selector.serving is not self._serving:
            self._serving = selector.serving
            self._serving_cost = estimate_inference_cost(self._serving, limit_image_size(image))
        frame_cost = max(self._serving_cost, self._min_fraction * self._original_cost)
        self._budget_seconds += frame_cost * self._multiplier
        while self._budget_seconds > 0:
            step_cost = selector.run_step(self._pool)
            # An idle learner does not accumulate budget.
            self._budget_seconds = 0 if step_cost is None else self._budget_seconds - step_cost
