# The baseline for your own data, from the zoo's COCO Faster R-CNN. It wants a GPU.
# For your own model, set MODEL.CONFIG and MODEL.WEIGHTS.
MODEL:
  CONFIG: COCO-Detection/faster_rcnn_R_50_FPN_3x.yaml
OUTPUT_DIR: output/detectron2/source_only
