"""Data sets, images, frames, batches and augmentation."""
