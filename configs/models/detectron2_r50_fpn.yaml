# The counterpart of r50_fpn.yaml in detectron2, from the same ImageNet weights.
MODEL:
  CONFIG: COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml
  WEIGHTS: timm:resnet50.a1_in1k
