# For vda transfer. Give MODEL.WEIGHTS.
_BASE_: source_only.yaml
DATASETS:
  UNLABELED: kitti/train
STUDY:
  ORACLE: kitti/train.json
  METHODS:
    best: {CONFIG: best.yaml}
    mean teacher: {CONFIG: mean_teacher.yaml}
OUTPUT_DIR: output/ultralytics/carla_to_kitti/study
