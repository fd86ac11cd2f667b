# A light decoder on a frozen DINOv2, whose features are cached. It trains in minutes on a CPU.
TASK: segmentation
MODEL:
  BACKBONE: {NAME: facebook/dinov2-small}
  DECODER: {DROPOUT: 0.5}
INPUT:
  MIN_SIZE: 364
  CROP: 252
  VIEWS: 500
  BLUR: 0
SOLVER:
  MAX_ITER: 400
  IMS_PER_BATCH: 8
  BASE_LR: 0.006
  WEIGHT_DECAY: 0.05
  CHECKPOINT_PERIOD: 200
