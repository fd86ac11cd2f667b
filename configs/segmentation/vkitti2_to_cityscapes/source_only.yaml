# Virtual KITTI 2, on the classes that it shares with Cityscapes. For version 1, set TRAIN to vkitti1.
_BASE_: ../../base/gpu_segmenter.yaml
DATASETS:
  TRAIN: vkitti2
  UNLABELED: cityscapes?split=train
  TEST: cityscapes?split=val
  CLASSES: [road, building, pole, traffic light, traffic sign, vegetation, terrain, sky, car]
  CLASS_MAP: {tree: vegetation, van: car}
INPUT:
  MIN_SIZE: 504
  CROP: 378
OUTPUT_DIR: output/segmentation/vkitti2_to_cityscapes/source_only
