# What renders the chart in its tests. deploy/setup.sh installs it when they run.
name: tandem-helm
channels:
  - conda-forge
dependencies:
  - kubernetes-helm=4.2.0
