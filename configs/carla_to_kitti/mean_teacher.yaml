_BASE_: source_only.yaml
DATASETS:
  UNLABELED: kitti/train
ADAPT:
  MEAN_TEACHER: {}
OUTPUT_DIR: output/carla_to_kitti/mean_teacher
