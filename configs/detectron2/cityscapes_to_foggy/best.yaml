_BASE_: [../../cityscapes_to_foggy/best.yaml, ../../models/detectron2_r50_fpn.yaml]
OUTPUT_DIR: output/detectron2/cityscapes_to_foggy/best
