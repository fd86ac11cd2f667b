# A full-size run for a GPU: DINOv2-base is fine-tuned, so nothing is cached.
TASK: segmentation
MODEL:
  BACKBONE: {NAME: facebook/dinov2-base, LR_MULTIPLIER: 0.02}
  DECODER: {CHANNELS: 256, DETAIL_CHANNELS: 64}
INPUT:
  MIN_SIZE: 1008
  CROP: 504
SOLVER:
  MAX_ITER: 20000
  IMS_PER_BATCH: 8
  BASE_LR: 0.0005
  WEIGHT_DECAY: 0.01
  AVERAGE_WINDOW: 0.05
