# Adapts to the images or video in DATASETS.UNLABELED. Compare it with source_only.yaml.
_BASE_: source_only.yaml
ADAPT:
  DA_FASTER: {}
OUTPUT_DIR: output/detectron2/da_faster
