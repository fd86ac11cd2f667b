_BASE_: [../../vkitti_clone/overcast.yaml, ../../models/detectron2_r50_fpn.yaml]
OUTPUT_DIR: output/detectron2/vkitti_clone/overcast
