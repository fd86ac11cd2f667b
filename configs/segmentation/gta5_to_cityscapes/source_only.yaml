# GTA5, on Cityscapes' 19 classes.
_BASE_: ../../base/gpu_segmenter.yaml
DATASETS:
  TRAIN: gta5
  UNLABELED: cityscapes?split=train
  TEST: cityscapes?split=val
  CLASSES: cityscapes19
OUTPUT_DIR: output/segmentation/gta5_to_cityscapes/source_only
