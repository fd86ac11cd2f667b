# A tiny detector for the toy world of `vda data generate`. It needs no download.
_BASE_: ../base/small_faster_rcnn.yaml
MODEL:
  BACKBONE:
    NAME: test_resnet
    PRETRAINED: false
  FPN:
    OUT_CHANNELS: 32
  RPN:
    ANCHOR_SIZES: [[16, 26], [40, 64]]
    ASPECT_RATIOS: [0.45, 2.2]
    PRE_NMS_TOPK_TRAIN: 100
    POST_NMS_TOPK_TRAIN: 64
    PRE_NMS_TOPK_TEST: 100
    POST_NMS_TOPK_TEST: 40
  ROI_HEADS:
    BATCH_SIZE_PER_IMAGE: 32
    POOLER_RESOLUTION: 4
    FC_DIM: 128
INPUT:
  MIN_SIZE: 128
  MAX_SIZE: 256
  ZOOM: [1, 1.2]
  CROP: [96, 128]
SOLVER:
  MAX_ITER: 400
  BASE_LR: 0.003
OUTPUT_DIR: output/demo/before
