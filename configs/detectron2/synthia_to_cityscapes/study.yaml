_BASE_: [../../synthia_to_cityscapes/study.yaml, ../../models/detectron2_r50_fpn.yaml]
OUTPUT_DIR: output/detectron2/synthia_to_cityscapes/study
