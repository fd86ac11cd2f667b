# SYNTHIA-RAND-CITYSCAPES, on its 16 classes. The mean of 13 is reported too.
_BASE_: ../../base/gpu_segmenter.yaml
DATASETS:
  TRAIN: synthia_rand
  UNLABELED: cityscapes?split=train
  TEST: cityscapes?split=val
  CLASSES: cityscapes16
OUTPUT_DIR: output/segmentation/synthia_to_cityscapes/source_only
