# Adapts to the images or video in DATASETS.UNLABELED. Compare it with source_only.yaml.
_BASE_: source_only.yaml
ADAPT:
  MEAN_TEACHER: {}
OUTPUT_DIR: output/detectron2/mean_teacher
