_BASE_: source_only.yaml
DATASETS:
  UNLABELED: kitti/train
ADAPT:
  DA_FASTER: {}
OUTPUT_DIR: output/carla_to_kitti/da_faster
