# From the root of a checkout: conda env create -f environment.yml
name: sparse-circuits
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - -r requirements.lock
      - -e .
