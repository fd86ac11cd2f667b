_BASE_: [source_only.yaml, ../methods/best.yaml]
OUTPUT_DIR: output/vkitti2_to_kitti/best
