# The table in docs/benchmarks.md. For vda transfer.
_BASE_: source_only.yaml
DATASETS:
  UNLABELED: kitti/train
STUDY:
  ORACLE: kitti/train.json
  METHODS:
    best: {CONFIG: best.yaml}
    mean teacher: {CONFIG: mean_teacher.yaml}
    aldi: {CONFIG: aldi.yaml}
    da faster: {CONFIG: da_faster.yaml}
    subspace: {CONFIG: subspace.yaml}
    outside labeller: {CONFIG: outside_labeller.yaml}
    10 labelled images: {LABELLED_IMAGES: 10}
OUTPUT_DIR: output/carla_to_kitti/study
