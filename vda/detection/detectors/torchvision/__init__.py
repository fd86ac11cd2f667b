"""The `Detector` implementation for torchvision models."""
