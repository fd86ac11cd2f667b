_BASE_: [../../carla_to_kitti/source_only.yaml, ../../models/detectron2_small.yaml]
OUTPUT_DIR: output/detectron2/carla_to_kitti/source_only
