# For vda transfer. Give MODEL.WEIGHTS, DATASETS.TRAIN and DATASETS.UNLABELED; DATASETS.TEST and
# STUDY.ORACLE if you have target labels.
_BASE_: source_only.yaml
STUDY:
  METHODS:
    best: {CONFIG: best.yaml}
    mean teacher: {CONFIG: mean_teacher.yaml}
OUTPUT_DIR: output/ultralytics/study
