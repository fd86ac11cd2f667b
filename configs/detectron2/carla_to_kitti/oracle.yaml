_BASE_: [../../carla_to_kitti/oracle.yaml, ../../models/detectron2_small.yaml]
OUTPUT_DIR: output/detectron2/carla_to_kitti/oracle
