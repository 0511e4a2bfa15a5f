# The oracle (transformers) and the stock clients that the end-to-end tests use.
name: tandem-test
channels:
  - conda-forge
dependencies:
  - python=3.13
  - pip
  - pytorch-cpu=2.14.1
  - transformers=5.17.0
  - jinja2
  - numpy
  - pytest
  - mypy=2.3.0
  - grpcurl=1.9.3
