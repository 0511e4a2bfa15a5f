# What the tests need from conda-forge: a CPU-only PyTorch and grpcurl. The rest is in requirements.txt.
name: tandem-test
channels:
  - conda-forge
dependencies:
  - python=3.13
  - pip
  - pytorch-cpu=2.14.1
  - grpcurl=1.9.3
