_BASE_: [../../vkitti2_to_kitti/study.yaml, ../../models/detectron2_r50_fpn.yaml]
OUTPUT_DIR: output/detectron2/vkitti2_to_kitti/study
