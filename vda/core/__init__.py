"""Task-independent mathematics: losses, kernels, subspaces, solvers, EMA and box overlaps."""
