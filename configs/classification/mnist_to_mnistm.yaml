_BASE_: digits.yaml
DATASETS:
  TRAIN: digits/mnist-train.npz
  UNLABELED: digits/mnistm-train.npz
  TEST: digits/mnistm-test.npz
ADAPT:
  METHOD: dann
OUTPUT_DIR: output/classification/mnist_to_mnistm
