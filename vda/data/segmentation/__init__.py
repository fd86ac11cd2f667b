"""Datasets of class masks: their label sets, mask encodings and directory layouts."""
