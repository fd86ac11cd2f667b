# methods/best.yaml without its DINOv2 labeller and on fewer images, for six minutes on one core.
_BASE_: [source_only.yaml, ../../methods/best.yaml]
DATASETS:
  UNLABELED: kitti/train
ADAPT:
  SELF_TRAINING: {ROUNDS: 2, SCALES: [1.1, 1.4], LABELLER: null, MAX_IMAGES: 160}
OUTPUT_DIR: output/ultralytics/carla_to_kitti/best
