# The ceiling: the same run on the target's own labels, at the target's scale.
_BASE_: source_only.yaml
DATASETS:
  TRAIN: segmentation/camvid/train
INPUT:
  ZOOM: [0.9, 1.25]
  FILL_HOLES: null
OUTPUT_DIR: output/carla_to_camvid/oracle
