# The fair baseline: everything in best.yaml that needs no target images.
_BASE_: ../base/dinov2_segmenter.yaml
DATASETS:
  TRAIN: segmentation/carla
  TEST: segmentation/camvid/test
  CLASSES: [sky, building, pole, road, sidewalk, vegetation, sign, fence, car, person]
  CLASS_MAP:
    none: sky
    wall: building
    road line: road
    traffic sign: sign
    vehicle: car
    pedestrian: person
OUTPUT_DIR: output/carla_to_camvid/source_only
