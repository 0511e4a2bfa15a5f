# The CUDA compiler, its runtime, CUTLASS and NCCL. deploy/setup.sh installs them only where they are needed.
name: tandem-cuda
channels:
  - conda-forge
dependencies:
  - cuda-version=13.0
  - cuda-nvcc-impl=13.0.88
  - cuda-cudart-static
  - nccl=2.29.3.1
  - cutlass=4.3.5
