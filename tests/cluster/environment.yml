# What the test of the Helm chart needs. deploy/setup.sh installs it when that test runs.
name: tandem-kubernetes
channels:
  - conda-forge
dependencies:
  - kubernetes-helm=4.2.0
  - kubernetes-server=1.34.3
  - etcd=3.4.16
