name: dbvae
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.15
  - pip
  - pip:
      - "--only-binary :all:"
      - --constraint constraints.txt
      - --editable .[check]
variables:
  DBVAE_CONDA: "1"  # tells run_all.sh to use this environment and make no .venv
