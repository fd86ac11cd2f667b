_BASE_: [source_only.yaml, ../base/gpu_study.yaml]
STUDY:
  ORACLE: cityscapes?split=train&fog=0.02
OUTPUT_DIR: output/cityscapes_to_foggy/study
