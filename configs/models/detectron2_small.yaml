# The counterpart of small_faster_rcnn.yaml in detectron2.
MODEL:
  CONFIG: configs/detectron2/networks/faster_rcnn_R_18_small.yaml
