"""The parts of a segmentation run: datasets, crops, the objective, the labeller and results."""
