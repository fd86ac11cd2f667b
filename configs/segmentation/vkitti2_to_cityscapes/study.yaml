_BASE_: source_only.yaml
STUDY:
  ORACLE: cityscapes?split=train
  METHODS:
    mean teacher: {CONFIG: mean_teacher.yaml}
    adversarial: {ADAPT: {ADVERSARIAL: {}}}
OUTPUT_DIR: output/segmentation/vkitti2_to_cityscapes/study
