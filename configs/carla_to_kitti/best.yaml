_BASE_: [source_only.yaml, ../methods/best.yaml]
DATASETS:
  UNLABELED: kitti/train
OUTPUT_DIR: output/carla_to_kitti/best
