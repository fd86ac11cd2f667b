_BASE_: ../models/r50_fpn.yaml
