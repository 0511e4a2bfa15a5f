tandem_library(tandem_cluster
  SOURCES discovery.cc model_gate.cc placement.cc replica_link.cc replica_set.cc
  DEPS absl::flat_hash_map absl::flat_hash_set tandem_support tandem_worker_proto)
