# Adapts to the images or video in DATASETS.UNLABELED. vda transfer compares it with source-only.
_BASE_: [source_only.yaml, ../../methods/best.yaml]
OUTPUT_DIR: output/ultralytics/best
