# Adapts to the images or video in DATASETS.UNLABELED. Compare it with source_only.yaml.
_BASE_: source_only.yaml
ADAPT:
  MEAN_TEACHER: {THRESHOLD: 0.5, IGNORE_THRESHOLD: 0.2}  # YOLO's scores estimate IoU, so are lower
OUTPUT_DIR: output/ultralytics/mean_teacher
