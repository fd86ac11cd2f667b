# The fair baseline: the methods' augmentation, averaging and budget, without target images.
# Give MODEL.WEIGHTS, such as the best.pt that tools/benchmarks/train_yolo.py writes.
_BASE_: [../../base/laptop_budget.yaml, ../../base/carla_to_kitti.yaml]
INPUT:  # fixed, since the oracle's labels would give it another size than the other runs
  MIN_SIZE: 224
  MAX_SIZE: 768
SOLVER:  # for a model that is already trained
  MAX_ITER: 300
  BASE_LR: 0.0003
OUTPUT_DIR: output/ultralytics/carla_to_kitti/source_only
