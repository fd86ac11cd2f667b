# Set MODEL.WEIGHTS to a source model. Without one, it first trains as source_only.yaml does.
_BASE_: source_only.yaml
DATASETS:
  UNLABELED: kitti/train
ADAPT:
  SUBSPACE: {}
OUTPUT_DIR: output/carla_to_kitti/subspace
