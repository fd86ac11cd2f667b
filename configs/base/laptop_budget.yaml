# A run of a few minutes on a CPU, on crops of small images.
INPUT:
  DEFAULT_SIZE: [224, 768]  # enlarged if the labelled objects need it
  ZOOM: [0.7, 1.5]
  CROP: [128, 256]
SOLVER:
  MAX_ITER: 1000
  IMS_PER_BATCH: 8
  BASE_LR: 0.0005
