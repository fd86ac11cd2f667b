"""Semantic segmentation: models, adaptation methods, training and studies."""
