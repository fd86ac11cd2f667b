# The baseline for your own data. Give DATASETS.TRAIN, and DATASETS.TEST if you have target labels.
_BASE_: ../base/small_faster_rcnn.yaml
OUTPUT_DIR: output/source_only
