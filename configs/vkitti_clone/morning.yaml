_BASE_: ../base/vkitti_clone.yaml
DATASETS:
  UNLABELED: vkitti2?variant=morning&scene=1,2,20
  TEST: vkitti2?variant=morning&scene=6,18
OUTPUT_DIR: output/vkitti_clone/morning
