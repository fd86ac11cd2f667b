_BASE_: [../../vkitti_clone/30_deg_right.yaml, ../../models/detectron2_r50_fpn.yaml]
OUTPUT_DIR: output/detectron2/vkitti_clone/30_deg_right
