"""The parts of a training run: data sets, model, objective, stages and results."""
