# vda with detectron2, which is not on PyPI:
#   micromamba create -f environment.yml && micromamba activate vda && pip install .
# For an NVIDIA GPU, change the build from cpu* to cuda*.
name: vda
channels:
  - conda-forge
dependencies:
  - python=3.12
  - detectron2=0.6=cpu*
  - pip
