# A larger DINOv2 labels the target images once, at a higher resolution.
TASK: segmentation
ADAPT:
  LABELLER: {}
  SELF_TRAINING: {WEIGHT: 2, CLASS_MIX: 0, CLASS_BALANCE: 0.3, JACCARD: 1}
