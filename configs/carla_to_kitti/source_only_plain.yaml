# The weak baseline that older papers compare with: no photometric augmentation, no averaging.
_BASE_: source_only.yaml
INPUT: {COLOUR: 0, GREY: 0, BLUR: 0, ERASE: 0}
SOLVER:
  AVERAGE_WINDOW: 0
OUTPUT_DIR: output/carla_to_kitti/source_only_plain
