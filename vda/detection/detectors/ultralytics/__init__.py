"""The back end for Ultralytics YOLO models, which needs the optional `ultralytics` package."""
