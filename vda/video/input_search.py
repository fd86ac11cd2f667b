"""Search for the `InputAdaptation` that suits a camera, on a few frames and without labels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from vda.data.images import ImageArray
from vda.detection.detectors.base import Detector
from vda.detection.predictor import Prediction
from vda.detection.pseudo_labels.flip_consistency import (
    DEFAULT_MARGIN,
    SCORE_EXPONENT,
    PredictionPair,
    compute_flip_consistency,
)
from vda.engine.acceleration.layers import FrozenNorm
from vda.video.compute_budget import IncrementalTask
from vda.video.contrast import ContrastNormalization
from vda.video.input_adaptation import IDENTITY, InputAdaptation
from vda.video.recipe import Recipe
from vda.video.teacher import TeacherView

# Maps the predictions on the first few probe images to a score. Higher is better.
ProbeScorer = Callable[[Sequence[PredictionPair]], float]

# These values are empirical.
SCALES = 0.25, 0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 2.8
NORM_MOMENTA = 0.25, 0.5, 0.75
MAX_UPSCALE = 3.0  # relative to the camera's resolution
MIN_INPUT_SIDE = 64  # pixels
MAX_UPSCALED_COST = 1.6  # reference seconds for one forward pass
# Tiles are tried, at this scale, if the typical object is smaller than this in the input's pixels.
TILED_SCALE, SMALL_OBJECT_PIXELS = 1.4, 45
MIN_NOISE_RATIO = 0.08  # noise over contrast, above which denoising is evaluated
# A candidate replaces the best so far if its score is higher by DEFAULT_MARGIN or one of these.
# Upscaling makes parts of objects look like whole ones. A cheaper teacher can label more frames.
UPSCALING_MARGIN, CHEAPER_TEACHER_MARGIN = 1.2, 0.95
# If the unchanged detector finds nothing, scores mostly count false positives. An inverted camera
# gains many times over, whereas inverting a normal one only changes which clutter is detected.
BLIND_INVERSION_MARGIN = 2.0
MAX_DOWNSCALING_GAIN = 10.0  # a larger factor on a working detector's score is false positives
CONTINUE_FRACTION = 0.85  # of the best score: above it, the next smaller scale is tried too
ABANDON_FRACTION = 0.5  # of the best score: below it, a third of the images decide
SEARCH_COST_PER_IMAGE = 9  # of a typical search, in forward passes of the unchanged detector
MIN_SCORE = 0.02  # below it, the detector finds nothing
MIN_SELECTED_SCORE = 0.005  # lower than MIN_SCORE, since a next change may build on this one

LAPLACIAN_KERNEL_NORM = 6  # of Immerkaer's 3x3 kernel
MAD_PER_SIGMA = 0.6745  # the median absolute deviation of a standard normal distribution


@dataclass
class InputSearch:
    """A greedy coordinate search, which starts from the unchanged detector.

    Attributes:
        detector: The original model, with the classes to adapt active.
        images: The (H, W, 3) probe images. Their first third should span the recording.
        inference_cost: The cost of one forward pass of `detector`.
        budget: No candidate is started that would take the total cost beyond this.
        recipe: Its `correction` and `views` enable the candidates.
        prefer_downscaling: Accept a smaller scale that scores about as high.
        score_probes: The objective.
        batch_size: The number of images per forward pass.
    """

    detector: Detector
    images: Sequence[ImageArray]
    inference_cost: float
    budget: float
    recipe: Recipe
    prefer_downscaling: bool = False
    score_probes: ProbeScorer = compute_flip_consistency
    batch_size: int = 1

    _best: InputAdaptation = field(default=IDENTITY, init=False)
    _scores: dict[InputAdaptation, float] = field(default_factory=dict, init=False)
    _pairs: dict[InputAdaptation, list[PredictionPair]] = field(default_factory=dict, init=False)
    _spent: float = field(default=0.0, init=False)

    def run(self) -> IncrementalTask[dict[InputAdaptation, float]]:
        """Return the score of each evaluated adaptation. The first key is the selected one."""
        yield from self._evaluate(IDENTITY)
        yield from self._search_smaller_scales()
        # Corrections are compared at a usable scale, since at a wrong one their scores are noise.
        # Low contrast is corrected first, because it can blind a detector at every scale.
        if not ContrastNormalization.from_images(self.images):
            yield from self._search_larger_scales()
        best_geometry = self._best
        if self.recipe.correction:
            yield from self._search_corrections()
        yield from self._search_larger_scales()
        yield from self._try_tiles()
        if self._best != best_geometry:
            yield from self._search_smaller_scales()
        selected = self._best
        if self.recipe.views and _estimate_noise_ratio(self.images[0]) > MIN_NOISE_RATIO:
            yield from self._try(replace(selected, denoised=True))
        return {selected: self._scores[selected]} | self._scores

    def _search_corrections(self) -> IncrementalTask[None]:
        for fit in ContrastNormalization.from_images, ContrastNormalization.from_exposure:
            if contrast := fit(self.images):
                yield from self._try(replace(self._best, contrast=contrast))
        margin = BLIND_INVERSION_MARGIN if self._scores[IDENTITY] < MIN_SCORE else DEFAULT_MARGIN
        yield from self._try(replace(self._best, contrast=self._best.contrast.invert()), margin)
        has_batch_norm = any(isinstance(layer, FrozenNorm) for layer in self.detector.modules())
        for momentum in NORM_MOMENTA if has_batch_norm else ():
            if not (yield from self._try(replace(self._best, norm_momentum=momentum))):
                return

    def _search_smaller_scales(self) -> IncrementalTask[None]:
        start = self._best
        margin = CHEAPER_TEACHER_MARGIN if self.prefer_downscaling else DEFAULT_MARGIN
        for scale in reversed(SCALES) if self.recipe.views else ():
            if scale < start.scale and scale * self._get_input_side() >= MIN_INPUT_SIDE:
                candidate = replace(start, scale=scale, tiled=False)
                previous = self._best
                yield from self._try(candidate, margin)
                max_score = MAX_DOWNSCALING_GAIN * self._scores[previous]
                if self._scores[previous] > MIN_SCORE and self._scores[self._best] > max_score:
                    self._best, self._scores[candidate] = previous, 0.0
                best_score = max(self._scores.values())
                if self._scores.get(candidate, -math.inf) < CONTINUE_FRACTION * best_score:
                    return

    def _search_larger_scales(self) -> IncrementalTask[None]:
        if not self.recipe.views:
            return
        input_scale = self._get_input_side() / min(self.images[0].shape[:2])
        for scale in SCALES[SCALES.index(self._best.scale) + 1 :]:
            candidate = replace(self._best, scale=scale)
            cost = candidate.estimate_cost(self.inference_cost)
            if scale > 1 and (cost > MAX_UPSCALED_COST or scale * input_scale > MAX_UPSCALE):
                break
            margin = UPSCALING_MARGIN if scale > 1 else DEFAULT_MARGIN
            is_blind = max(self._scores.values()) < MIN_SCORE
            if not (yield from self._try(candidate, margin)) and not is_blind:
                break

    def _try_tiles(self) -> IncrementalTask[None]:
        input_scale = self._get_input_side() / min(self.images[0].shape[:2])
        can_tile = not (self.detector.supports_crops or self.detector.preprocessing.tiled)
        if (
            self.recipe.views
            and can_tile
            and self._measure_object_size() * input_scale < SMALL_OBJECT_PIXELS
        ):
            scale = min(TILED_SCALE, 2 * self._best.scale)
            yield from self._try(replace(self._best, scale=scale, tiled=True))

    def _try(
        self, candidate: InputAdaptation, margin: float = DEFAULT_MARGIN
    ) -> IncrementalTask[bool]:
        """Evaluate `candidate` if the budget allows, and return whether it is the new best."""
        if candidate not in self._scores:
            cost = 2 * len(self.images) * candidate.estimate_cost(self.inference_cost)
            if self._spent + cost > self.budget:
                return False
            yield from self._evaluate(candidate)
        # A margin below 1 is relative to the highest score, so that losses do not accumulate.
        baseline = self._scores[self._best] if margin > 1 else max(self._scores.values())
        is_better = self._scores[candidate] > max(MIN_SELECTED_SCORE, margin * baseline)
        if is_better:
            self._best = candidate
        return is_better

    def _evaluate(self, candidate: InputAdaptation) -> IncrementalTask[None]:
        view = TeacherView.create(self.detector, candidate, self.images, self.inference_cost)
        pairs = self._pairs[candidate] = []
        for pair in view.predict_pairs(self.images, self.batch_size):
            pairs.append(pair)
            self._spent += 2 * view.cost
            yield 2 * view.cost
            if self._scores and len(pairs) == max(2, len(self.images) // 3):
                best_score = self.score_probes(self._pairs[self._best][: len(pairs)])
                score = self.score_probes(pairs)
                if best_score > MIN_SCORE and score < ABANDON_FRACTION * best_score:
                    self._scores[candidate] = self._scores[self._best] * score / best_score
                    return
        self._scores[candidate] = self.score_probes(pairs)

    def _get_input_side(self) -> int:
        """Return the short side of the unchanged detector's input, in pixels."""
        size = self.images[0].shape[1::-1]
        return min(self.detector.preprocessing.resize.compute_output_size(*size))

    def _measure_object_size(self) -> float:
        """Return the typical side of the best candidate's boxes, in the pixels of `images`."""
        boxes, _, scores = Prediction.concatenate(pair[0] for pair in self._pairs[self._best])
        if not len(boxes):
            return 0.0
        sides = (boxes[:, 2:] - boxes[:, :2]).clip(0).prod(1) ** 0.5
        weights = scores.astype(float) ** SCORE_EXPONENT
        return float(np.quantile(sides, 0.5, weights=weights, method="inverted_cdf"))


def _estimate_noise_ratio(image: ImageArray) -> float:
    """Return the noise's standard deviation (Immerkaer 1996) over that of `image`.

    The estimate uses the median response instead of the mean, so that edges do not count.
    """
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32)
    kernel = np.array([1, -2, 1], np.float32)
    responses = np.abs(cv2.sepFilter2D(grey, -1, kernel, kernel))
    noise_std = np.median(responses) / (LAPLACIAN_KERNEL_NORM * MAD_PER_SIGMA)
    return float(noise_std / max(float(grey.std()), 1))
