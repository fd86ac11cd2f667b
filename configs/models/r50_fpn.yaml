# The network of torchvision's fasterrcnn_resnet50_fpn, from ImageNet weights. It wants a GPU.
MODEL:
  BACKBONE:
    NAME: resnet50.a1_in1k
    FREEZE_AT: 2
  FPN:
    STRIDES: [4, 8, 16, 32]
    OUT_CHANNELS: 256
  ROI_HEADS:
    BATCH_SIZE_PER_IMAGE: 512
