# The step that tools/benchmarks/train_step.py times. It is for timing, not for accuracy.
_BASE_: ../base/r50_fpn.yaml
DATASETS:
  TRAIN: kitti/train.json
  UNLABELED: kitti/val
  TEST: []
  CLASSES: [car]
INPUT:
  MIN_SIZE: 375
  MAX_SIZE: 1242
  ZOOM: [1, 1]
SOLVER:
  MAX_ITER: 10
  IMS_PER_BATCH: 4  # 2 source + 2 target
ADAPT:
  BURN_IN: 0
  MEAN_TEACHER: {}
OUTPUT_DIR: output/speed/r50_fpn_mean_teacher
