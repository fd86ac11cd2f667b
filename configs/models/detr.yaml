# DETR R50, trained on COCO. It wants a GPU.
MODEL:
  WEIGHTS: facebook/detr-resnet-50
SOLVER:
  BASE_LR: 0.00001  # DETR's rate for its backbone, and its clipping
  CLIP_NORM: 0.1
