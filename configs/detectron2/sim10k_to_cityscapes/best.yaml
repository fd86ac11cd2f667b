_BASE_: [../../sim10k_to_cityscapes/best.yaml, ../../models/detectron2_r50_fpn.yaml]
OUTPUT_DIR: output/detectron2/sim10k_to_cityscapes/best
