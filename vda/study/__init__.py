"""The transfer study that all tasks use: rows, seeds, shared burn-in, clusters and tables."""
