_BASE_: ../base/vkitti_clone.yaml
DATASETS:
  UNLABELED: vkitti2?variant=15-deg-right&scene=1,2,20
  TEST: vkitti2?variant=15-deg-right&scene=6,18
OUTPUT_DIR: output/vkitti_clone/15_deg_right
