_BASE_: [source_only.yaml, ../base/gpu_study.yaml]
STUDY:
  ORACLE: cityscapes?split=train
OUTPUT_DIR: output/sim10k_to_cityscapes/study
