_BASE_: source_only.yaml
DATASETS:
  UNLABELED: kitti/train
ADAPT:
  MEAN_TEACHER: {THRESHOLD: 0.5, IGNORE_THRESHOLD: 0.2}  # YOLO's scores estimate IoU, so are lower
OUTPUT_DIR: output/ultralytics/carla_to_kitti/mean_teacher
