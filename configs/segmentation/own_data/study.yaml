# For vda transfer. Set DATASETS.TRAIN, UNLABELED and TEST.
_BASE_: source_only.yaml
STUDY:
  METHODS:
    best: {CONFIG: best.yaml}
    mean teacher: {CONFIG: ../methods/mean_teacher.yaml}
OUTPUT_DIR: output/segmentation/study
