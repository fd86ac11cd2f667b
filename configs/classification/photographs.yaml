# An ImageNet ResNet-18, small enough for a laptop. Give DATASETS and ADAPT.METHOD.
TASK: classification
MODEL:
  BACKBONE: resnet18.a1_in1k
  IMAGE_SIZE: 128
SOLVER:
  MAX_ITER: 200
  IMS_PER_BATCH: 48
  BASE_LR: 0.001
OUTPUT_DIR: output/classification/photographs
