# Self-training with class mixing and masked consistency, as in MIC.
TASK: segmentation
ADAPT:
  SELF_TRAINING: {}
  MASKED_CONSISTENCY: {}
