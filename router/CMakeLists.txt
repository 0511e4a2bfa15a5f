add_subdirectory(api)
add_subdirectory(api/http)
add_subdirectory(cli)
add_subdirectory(cluster)
add_subdirectory(generation)
add_subdirectory(sampling)
add_subdirectory(sampling/grammar)
add_subdirectory(text/output)
add_subdirectory(text/template)
add_subdirectory(text/tokenizer)

tandem_program(tandem-router
  SOURCES main.cc memory_setup.cc
  DEPS tandem_cpu tandem_flags tandem_generation tandem_grpc_api tandem_http tandem_serving)
