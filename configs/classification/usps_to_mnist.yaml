_BASE_: digits.yaml
DATASETS:
  TRAIN: digits/usps-train.npz
  UNLABELED: digits/mnist-train.npz
  TEST: digits/mnist-test.npz
ADAPT:
  METHOD: robust_clustering
OUTPUT_DIR: output/classification/usps_to_mnist
