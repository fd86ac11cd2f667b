# The fair baseline: the methods' augmentation, averaging and budget, without target images.
_BASE_: [../base/small_faster_rcnn.yaml, ../base/carla_to_kitti.yaml]
INPUT:  # fixed, since the oracle's labels would give it another size than the other runs
  MIN_SIZE: 224
  MAX_SIZE: 768
OUTPUT_DIR: output/carla_to_kitti/source_only
