# The nearest to ALDI++: soft distillation, with half the target's 32-pixel blocks masked.
ADAPT:
  MEAN_TEACHER: {LABELS: soft, IGNORE_THRESHOLD: 1, MASK_SHARE: 0.5, MASK_BLOCK: 32}
