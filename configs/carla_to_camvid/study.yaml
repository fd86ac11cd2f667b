# For vda transfer. docs/segmentation.md has the results of the baseline, best and the oracle.
_BASE_: source_only.yaml
DATASETS:
  UNLABELED: segmentation/camvid/train/images
STUDY:
  ORACLE: segmentation/camvid/train
  METHODS:
    best: {CONFIG: best.yaml}
    mean teacher: {CONFIG: configs/segmentation/methods/mean_teacher.yaml}
    adversarial: {ADAPT: {ADVERSARIAL: {}}}
    10 labelled images: {LABELLED_IMAGES: 10}
OUTPUT_DIR: output/carla_to_camvid/study
