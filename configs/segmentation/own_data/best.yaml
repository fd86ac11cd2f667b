# Also set DATASETS.UNLABELED.
_BASE_: [source_only.yaml, ../methods/labeller.yaml]
ADAPT:
  LABELLER: {IMAGES: 60}
OUTPUT_DIR: output/segmentation/best
