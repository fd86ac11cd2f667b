_BASE_: ../base/vkitti_clone.yaml
DATASETS:
  UNLABELED: vkitti2?variant=30-deg-right&scene=1,2,20
  TEST: vkitti2?variant=30-deg-right&scene=6,18
OUTPUT_DIR: output/vkitti_clone/30_deg_right
