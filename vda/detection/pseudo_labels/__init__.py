"""Pseudo-label types, thresholds and test-time augmentation, shared by training and cameras."""
