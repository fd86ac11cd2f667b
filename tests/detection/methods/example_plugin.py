"""A plug-in method that adds no loss and uses the round and after-training hooks.

From the middle of the adaptation phase on, it trains on a second labelled dataset instead of the
source. After training, it raises the final model's background logit.
"""

import torch

from vda.data.sampling import ImageSampler
from vda.detection.methods.base import BaseMethodOptions, Method


class FineTuningOptions(BaseMethodOptions):
    needs_target = False

    labelled: str
    background_offset: float = 0.0

    def build(self, detector):
        return FineTuning(self)

    @property
    def input_datasets(self):
        return {"LABELLED": self.labelled}


class FineTuning(Method):
    def __init__(self, options):
        super().__init__()
        self.options = options
        self.started_rounds = []

    def prepare(self, context):
        self.dataset = context.labelled_datasets[self.options.labelled]
        self.source_sampler = context.source_sampler

    def get_round_start_steps(self, first_step, end_step):
        self.switch_step = (first_step + end_step) // 2
        return [first_step, self.switch_step]

    def begin_round(self, start_step):
        self.started_rounds.append(start_step)
        if start_step < self.switch_step:
            return None
        source = self.source_sampler
        return ImageSampler([self.dataset], source.resize, source.augmentation, source.seed)

    @torch.no_grad()
    def after_training(self, detector):
        classifier = detector.model.roi_heads.box_predictor.cls_score
        classifier.bias[0] += self.options.background_offset
        return {"fine_tuning": {"rounds": self.started_rounds, "images": len(self.dataset)}}
