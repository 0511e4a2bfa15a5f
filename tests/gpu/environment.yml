# What lists the kernels' machine code, for test_pack.py.
name: tandem-disassembler
channels:
  - conda-forge
dependencies:
  - cuda-version=13.0
  - cuda-cuobjdump
  - cuda-nvdisasm
