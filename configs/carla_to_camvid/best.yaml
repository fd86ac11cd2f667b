_BASE_: [source_only.yaml, ../segmentation/methods/labeller.yaml]
DATASETS:
  UNLABELED: segmentation/camvid/train/images
ADAPT:
  LABELLER: {IMAGES: 60}
OUTPUT_DIR: output/carla_to_camvid/best
