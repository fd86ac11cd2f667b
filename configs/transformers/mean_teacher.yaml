# Adapts to the images or video in DATASETS.UNLABELED. Compare it with source_only.yaml.
_BASE_: source_only.yaml
ADAPT:
  BURN_IN: 0.1
  MEAN_TEACHER: {}
OUTPUT_DIR: output/transformers/mean_teacher
