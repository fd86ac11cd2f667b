_BASE_: [source_only.yaml, ../methods/mean_teacher.yaml]
OUTPUT_DIR: output/segmentation/synthia_to_cityscapes/mean_teacher
