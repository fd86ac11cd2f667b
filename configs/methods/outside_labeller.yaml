# The best recipe, and the boxes of a detector that has seen real labels. Report it apart.
_BASE_: best.yaml
ADAPT:
  SELF_TRAINING:
    OUTSIDE_LABELLER: facebook/detr-resnet-50
