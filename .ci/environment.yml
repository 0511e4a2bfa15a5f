# Formatters, linters and clang's sanitizers.
name: tandem-lint
channels:
  - conda-forge
dependencies:
  - clang=22.1.0
  - clang-tools=22.1.0
  - clang-format=22.1.0
  - compiler-rt=22.1.0
  - buf=1.66.0
  - ruff=0.16.9
  - shellcheck=0.11.0
