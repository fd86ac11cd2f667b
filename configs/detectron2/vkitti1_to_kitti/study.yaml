_BASE_: [../../vkitti1_to_kitti/study.yaml, ../../models/detectron2_r50_fpn.yaml]
OUTPUT_DIR: output/detectron2/vkitti1_to_kitti/study
