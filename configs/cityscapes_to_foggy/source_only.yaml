# The densest of the three fogs.
_BASE_: [../base/r50_fpn.yaml, ../base/gpu_budget.yaml]
DATASETS:
  TRAIN: cityscapes?split=train&fog=none
  UNLABELED: cityscapes?split=train&fog=0.02
  TEST: cityscapes?split=val&fog=0.02
  CLASSES: [person, rider, car, truck, bus, train, motorcycle, bicycle]
INPUT:
  MIN_SIZE: 1024
  MAX_SIZE: 2048
OUTPUT_DIR: output/cityscapes_to_foggy/source_only
