tandem_library(tandem_origins SOURCES origin_policy.cc)
tandem_library(tandem_grpc_api SOURCES grpc_call.cc grpc_service.cc upload_watch.cc
  DEPS tandem_inference tandem_origins)
