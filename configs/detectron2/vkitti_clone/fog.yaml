_BASE_: [../../vkitti_clone/fog.yaml, ../../models/detectron2_r50_fpn.yaml]
OUTPUT_DIR: output/detectron2/vkitti_clone/fog
