# Set DATASETS.TRAIN, and DATASETS.TEST if you have labelled target images.
_BASE_: ../../base/dinov2_segmenter.yaml
OUTPUT_DIR: output/segmentation/source_only
