# The baseline for your own data. Give MODEL.WEIGHTS (your best.pt) and DATASETS.TRAIN, and
# DATASETS.TEST if you have target labels. The image size starts from the model's `imgsz`.
INPUT:
  ZOOM: [0.7, 1.5]
  CROP: [320, 320]
SOLVER:
  MAX_ITER: 1000
OUTPUT_DIR: output/ultralytics/source_only
