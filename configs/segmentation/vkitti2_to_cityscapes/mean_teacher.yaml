_BASE_: [source_only.yaml, ../methods/mean_teacher.yaml]
OUTPUT_DIR: output/segmentation/vkitti2_to_cityscapes/mean_teacher
