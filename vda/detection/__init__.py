"""Detectors, the methods that adapt them, and training and running them."""
