tandem_library(tandem_grpc_api SOURCES grpc_service.cc DEPS tandem_inference)
