_BASE_: digits.yaml
DATASETS:
  TRAIN: digits/mnist-train.npz
  UNLABELED: digits/usps-train.npz
  TEST: digits/usps-test.npz
ADAPT:
  METHOD: robust_clustering
OUTPUT_DIR: output/classification/mnist_to_usps
