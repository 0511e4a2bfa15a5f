add_subdirectory(api/page)
add_subdirectory(sampling)
add_subdirectory(sampling/grammar)
add_subdirectory(text/output)
add_subdirectory(text/template)
add_subdirectory(text/tokenizer)

file(GLOB_RECURSE generation_sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
     cluster/*.cc dispatch/*.cc request/*.cc)
# The link to workers is compiled with the program, whose other files read gRPC's headers too.
list(REMOVE_ITEM generation_sources cluster/grpc_link.cc)
tandem_library(tandem_generation
  SOURCES ${generation_sources} router.cc sampling/checkpoint_defaults.cc
          sampling/resolve_sampler.cc
  DEPS absl::crc32c absl::flat_hash_map absl::flat_hash_set absl::node_hash_map tandem_grammar
       tandem_inference_proto tandem_output tandem_runtime tandem_samplers tandem_template
       tandem_tokenizer tandem_wire)
target_compile_definitions(tandem_generation PRIVATE TANDEM_VERSION="${PROJECT_VERSION}")

file(GLOB grpc_sources CONFIGURE_DEPENDS api/grpc/*.cc)
file(GLOB http_sources CONFIGURE_DEPENDS api/*.cc api/anthropic/*.cc api/dialect/*.cc
     api/http/*.cc api/openai/*.cc)
tandem_library(tandem_http
  SOURCES ${http_sources}
  DEPS tandem_generation tandem_page Boost::url absl::cord absl::random_random)

tandem_program(tandem-router
  SOURCES ${grpc_sources} cluster/grpc_link.cc main.cc memory_setup.cc
  DEPS tandem_cpu tandem_flags tandem_generation tandem_http tandem_serving)
