# The best recipe found. It reads no real label, and no detector trained on any.
ADAPT:
  BURN_IN: 0.25
  SELF_TRAINING: {}
