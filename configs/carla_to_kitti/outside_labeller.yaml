_BASE_: [source_only.yaml, ../methods/outside_labeller.yaml]
DATASETS:
  UNLABELED: kitti/train
OUTPUT_DIR: output/carla_to_kitti/outside_labeller
