# Virtual KITTI 2's plain variant. Scenes 6 and 18 are kept for testing.
_BASE_: [r50_fpn.yaml, gpu_budget.yaml, ../methods/best.yaml]
DATASETS:
  TRAIN: vkitti2?variant=clone&scene=1,2,20
  CLASSES: [car]
  CLASS_MAP: {van: car}
INPUT:
  MIN_SIZE: 375
  MAX_SIZE: 1242
