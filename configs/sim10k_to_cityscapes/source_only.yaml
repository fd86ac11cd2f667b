_BASE_: [../base/r50_fpn.yaml, ../base/gpu_budget.yaml]
DATASETS:
  TRAIN: sim10k
  UNLABELED: cityscapes?split=train
  TEST: cityscapes?split=val
  CLASSES: [car]
INPUT:
  MIN_SIZE: 1024
  MAX_SIZE: 2048
OUTPUT_DIR: output/sim10k_to_cityscapes/source_only
