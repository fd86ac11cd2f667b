_BASE_: [../../vkitti_clone/15_deg_left.yaml, ../../models/detectron2_r50_fpn.yaml]
OUTPUT_DIR: output/detectron2/vkitti_clone/15_deg_left
