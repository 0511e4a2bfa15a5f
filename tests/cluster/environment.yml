# An API server, for the slow test of the Helm chart. deploy/setup.sh installs it when that runs.
name: tandem-kubernetes
channels:
  - conda-forge
dependencies:
  - kubernetes-server=1.34.3
  - etcd=3.4.16
