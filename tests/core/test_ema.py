"""The exponential moving average of a model."""

import copy

import torch
from torch import nn

from vda.core.ema import ModelEMA


def test_ema_averages_parameters_and_running_statistics():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    ema = ModelEMA(model, window=4).train()
    initial_state = copy.deepcopy(model.state_dict())
    model(torch.randn(8, 2) + 3)
    model[0].weight.data += 1
    for step in range(100, 103):
        ema.update(model, step)
    for key in "0.weight", "1.running_mean":
        expected = 0.75**3 * initial_state[key] + (1 - 0.75**3) * model.state_dict()[key]
        torch.testing.assert_close(ema.model.state_dict()[key], expected)
    assert not ema.model.training


def test_ema_update_rate_is_one_for_first_step_or_zero_window():
    model = nn.Linear(2, 2)
    assert ModelEMA(model, window=1000).compute_update_rate(0) == 1
    assert ModelEMA(model, window=1000).compute_update_rate(10**6) == 1 / 1000
    assert ModelEMA(model, window=0).compute_update_rate(10**6) == 1
