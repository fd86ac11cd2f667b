_BASE_: [source_only.yaml, ../methods/best.yaml]
OUTPUT_DIR: output/cityscapes_to_foggy/best
