# SYNTHIA-RAND-CITYSCAPES, on the six classes that are usually compared.
_BASE_: [../base/r50_fpn.yaml, ../base/gpu_budget.yaml]
DATASETS:
  TRAIN: synthia_rand
  UNLABELED: cityscapes?split=train
  TEST: cityscapes?split=val
  CLASSES: [person, rider, car, bus, motorcycle, bicycle]
INPUT:
  MIN_SIZE: 1024
  MAX_SIZE: 2048
OUTPUT_DIR: output/synthia_to_cityscapes/source_only
