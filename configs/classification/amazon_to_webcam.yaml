_BASE_: photographs.yaml
DATASETS:
  TRAIN: office-caltech/images/amazon
  UNLABELED: office-caltech/images/webcam
ADAPT:
  METHOD: dann
OUTPUT_DIR: output/classification/amazon_to_webcam
