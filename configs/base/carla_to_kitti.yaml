# Synthetic CARLA frames to real KITTI ones. datasets/README.md gives the layout.
DATASETS:
  TRAIN: carla
  TEST: kitti/val.json
  CLASSES: [car]
  CLASS_MAP: {vehicle: car}
