_BASE_: [source_only.yaml, ../methods/best.yaml]
OUTPUT_DIR: output/sim10k_to_cityscapes/best
