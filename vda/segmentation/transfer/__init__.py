"""The transfer study of a segmentation model."""
