"""The `Detector` implementation for DETR-like Hugging Face transformers models."""
