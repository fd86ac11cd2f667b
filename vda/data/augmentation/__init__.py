"""Geometric, photometric and copy-paste augmentation."""
