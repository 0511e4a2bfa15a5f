# Just enough to download XGrammar's source archive with the user's own pip configuration.
name: tandem-pip
channels:
  - conda-forge
dependencies:
  - python=3.13
  - pip
