# The angle of a digit, from MNIST to MNIST-M. tools/benchmarks/pose.py generates the datasets.
TASK: pose
MODEL:
  BACKBONE: digits
  IMAGE_SIZE: 24
DATASETS:
  TRAIN: rotated_digits/source.npz
  LABELED: rotated_digits/labeled.npz
  UNLABELED: rotated_digits/unlabeled.npz
  TEST: rotated_digits/test.npz
INPUT: {COLOUR: 0, GREY: 0, BLUR: 0, ERASE: 0}
ADAPT:
  METHOD: pairwise
SOLVER:
  MAX_ITER: 1500
  IMS_PER_BATCH: 64
  BASE_LR: 0.001
OUTPUT_DIR: output/pose/rotated_digits
