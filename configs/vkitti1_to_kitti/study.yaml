_BASE_: [source_only.yaml, ../base/gpu_study.yaml]
STUDY:
  ORACLE: kitti_tracking?sequence=0,3,4,5,7,9,12,13,16,17
OUTPUT_DIR: output/vkitti1_to_kitti/study
