# A small network from random weights, for images of up to 32 pixels. Give DATASETS and ADAPT.METHOD.
TASK: classification
MODEL:
  BACKBONE: digits
  IMAGE_SIZE: 24
INPUT: {ROTATE: 12, ZOOM: 0.45, SHIFT: 0.06, FLIP: 0, COLOUR: 0, GREY: 0, BLUR: 0, ERASE: 0}
ADAPT:
  BURN_IN: 0.5
SOLVER:
  MAX_ITER: 3000
  IMS_PER_BATCH: 128
  BASE_LR: 0.001
OUTPUT_DIR: output/classification/digits
