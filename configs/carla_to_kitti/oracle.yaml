# The ceiling: the same run on the target's own labels.
_BASE_: source_only.yaml
DATASETS:
  TRAIN: kitti/train.json
OUTPUT_DIR: output/carla_to_kitti/oracle
