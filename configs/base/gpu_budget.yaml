# A full-size run, on whole images.
SOLVER:
  MAX_ITER: 15000
  IMS_PER_BATCH: 8
