# The baseline for your own data, from a Hugging Face detector. It wants a GPU.
_BASE_: ../models/detr.yaml
SOLVER:
  MAX_ITER: 2000
OUTPUT_DIR: output/transformers/source_only
