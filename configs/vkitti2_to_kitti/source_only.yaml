# KITTI's sequences 1, 2, 6, 18 and 20 are left out, since Virtual KITTI clones them.
_BASE_: [../base/r50_fpn.yaml, ../base/gpu_budget.yaml]
DATASETS:
  TRAIN: vkitti2
  UNLABELED: kitti_tracking?sequence=0,3,4,5,7,9,12,13,16,17
  TEST: kitti_tracking?sequence=8,10,11,14,15,19
  CLASSES: [car]
  CLASS_MAP: {van: car}
INPUT:
  MIN_SIZE: 375
  MAX_SIZE: 1242
OUTPUT_DIR: output/vkitti2_to_kitti/source_only
