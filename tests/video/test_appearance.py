"""The per-track appearance models."""

import numpy as np

from vda.video.appearance import fit_multitask_ridge


def test_multitask_ridge_matches_joint_least_squares():
    rng = np.random.default_rng(0)
    tasks = [(rng.normal(size=(count, 6)), rng.normal(size=count)) for count in (3, 9, 4)]
    coupling, shrinkage = 0.7, 0.2
    *task_blocks, shared_block = np.eye(4)[:, None]  # select one model from the stacked weights
    design = [np.kron(block, x) for block, (x, _) in zip(task_blocks, tasks, strict=True)]
    design += [coupling**0.5 * np.kron(block - shared_block, np.eye(6)) for block in task_blocks]
    design.append(shrinkage**0.5 * np.kron(shared_block, np.eye(6)))
    targets = np.concatenate([*(y for _, y in tasks), np.zeros(24)])
    expected = np.linalg.lstsq(np.vstack(design), targets)[0].reshape(4, 6)[:3]
    np.testing.assert_allclose(fit_multitask_ridge(tasks, coupling, shrinkage), expected, atol=1e-9)
