# Continues from the MODEL.WEIGHTS of a source_only.yaml run.
_BASE_: source_only.yaml
ADAPT:
  BURN_IN: 0
  MEAN_TEACHER: {}
OUTPUT_DIR: output/demo/after
