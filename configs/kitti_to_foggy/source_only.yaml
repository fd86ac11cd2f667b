# KITTI to a copy in simulated fog, which tools/benchmarks/foggy_kitti.py writes. Three classes.
_BASE_: ../base/small_faster_rcnn.yaml
DATASETS:
  TRAIN: kitti/train.json
  TEST: kitti_foggy/val.json
INPUT:
  MIN_SIZE: 224
  MAX_SIZE: 768
OUTPUT_DIR: output/kitti_to_foggy/source_only
