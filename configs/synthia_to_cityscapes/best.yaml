_BASE_: [source_only.yaml, ../methods/best.yaml]
OUTPUT_DIR: output/synthia_to_cityscapes/best
