# A plain detectron2 config for a laptop: ResNet-18 under a narrow FPN, at strides 8 and 16.
VERSION: 2
MODEL:
  META_ARCHITECTURE: GeneralizedRCNN
  BACKBONE:
    NAME: build_resnet_fpn_backbone
  RESNETS:
    DEPTH: 18
    RES2_OUT_CHANNELS: 64
    OUT_FEATURES: [res3, res4, res5]
  FPN:
    IN_FEATURES: [res3, res4, res5]
    OUT_CHANNELS: 64
  ANCHOR_GENERATOR:
    SIZES: [[16, 25, 40], [64, 100, 160]]
  RPN:
    IN_FEATURES: [p3, p4]
    BATCH_SIZE_PER_IMAGE: 64
    PRE_NMS_TOPK_TRAIN: 200
    POST_NMS_TOPK_TRAIN: 128
    PRE_NMS_TOPK_TEST: 200
    POST_NMS_TOPK_TEST: 100
  ROI_HEADS:
    NAME: StandardROIHeads
    IN_FEATURES: [p3, p4]
    BATCH_SIZE_PER_IMAGE: 48
    SCORE_THRESH_TEST: 0.01
  ROI_BOX_HEAD:
    NAME: FastRCNNConvFCHead
    POOLER_RESOLUTION: 5
    NUM_FC: 2
    FC_DIM: 256
  WEIGHTS: timm:resnet18.a1_in1k
INPUT:
  MIN_SIZE_TEST: 224
  MAX_SIZE_TEST: 768
