"""Batch splitting, burn-in and the EMA of the shared adaptation objective."""

import pytest
from torch import nn

from vda.engine.adaptation import AdaptationObjective, split_batch_size
from vda.engine.solver import SolverOptions


@pytest.mark.parametrize(("batch_size", "expected"), [(8, (4, 4)), (5, (3, 2)), (1, (1, 1))])
def test_batch_is_split_between_domains_only_while_adapting(batch_size, expected):
    assert split_batch_size(batch_size, is_adapting=True) == expected
    assert split_batch_size(batch_size, is_adapting=False) == (batch_size, 0)


def test_objective_has_burn_in_and_stores_ema_under_average_prefix():
    class EmptyObjective(AdaptationObjective):
        def forward(self, batch, step):
            return {}

    solver = SolverOptions(max_iter=200, average_window=0.25)
    objective = EmptyObjective(nn.Linear(1, 1, bias=False), solver, burn_in_steps=2)
    assert [objective.is_burn_in(step) for step in range(3)] == [True, True, False]
    assert objective.average.window == 50
    assert list(objective.state_dict()) == ["average.model.weight"]
