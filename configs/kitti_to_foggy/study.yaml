# For vda transfer.
_BASE_: source_only.yaml
DATASETS:
  UNLABELED: kitti_foggy/train
STUDY:
  ORACLE: kitti_foggy/train.json
  METHODS:
    best: {CONFIG: ../methods/best.yaml}
    da faster: {ADAPT: {DA_FASTER: {}}}
    subspace: {ADAPT: {SUBSPACE: {}}}
OUTPUT_DIR: output/kitti_to_foggy/study
