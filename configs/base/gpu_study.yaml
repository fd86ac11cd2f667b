STUDY:
  METHODS:
    best: {CONFIG: configs/methods/best.yaml}
    mean teacher: {ADAPT: {MEAN_TEACHER: {}}}
    aldi: {CONFIG: configs/methods/aldi.yaml}
    subspace: {ADAPT: {SUBSPACE: {}}}
