"""Object tracking, and adaptation of a detector to a camera. `pipeline.py` is the overview."""
