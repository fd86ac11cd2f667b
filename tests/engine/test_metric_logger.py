"""The history of logged metrics."""

import torch

from vda.engine.metric_logger import MAX_HISTORY_LENGTH, MetricLogger


def test_history_is_bounded_and_keeps_the_latest_step(tmp_path):
    history = [{"step": step} for step in range(MAX_HISTORY_LENGTH)]
    with MetricLogger(tmp_path, history, 0, 1) as metric_logger:
        metric_logger.add_step({"loss/total": torch.tensor(1.0)})
        metric_logger.write_means(5000, metric_logger.pop_means(), 0.1)
    assert len(history) < MAX_HISTORY_LENGTH and (history[0]["step"], history[-1]["step"]) == (
        0,
        5000,
    )
