"""The `Detector` implementation for detectron2 models."""
