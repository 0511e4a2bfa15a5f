# tandem_proto(NAME STEM [SERVICE]) compiles STEM.proto, and with SERVICE its gRPC stubs too.
function(tandem_proto name stem)
  set(out ${PROJECT_BINARY_DIR}/generated)
  file(MAKE_DIRECTORY ${out})
  set(files ${out}/${stem}.pb.cc ${out}/${stem}.pb.h)
  set(options --cpp_out=${out})
  if("SERVICE" IN_LIST ARGN)
    list(APPEND files ${out}/${stem}.grpc.pb.cc ${out}/${stem}.grpc.pb.h)
    list(APPEND options --grpc_out=${out}
         --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>)
  endif()
  add_custom_command(
    OUTPUT ${files}
    COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} ${options} ${stem}.proto
    DEPENDS ${stem}.proto)
  add_library(${name} STATIC ${files})
  target_include_directories(${name} SYSTEM PUBLIC ${out})
  target_link_libraries(${name} PUBLIC gRPC::grpc++ protobuf::libprotobuf)
endfunction()

tandem_proto(tandem_inference_proto tandem/v1/inference SERVICE)
tandem_proto(tandem_worker_proto tandem/v1/worker SERVICE)
tandem_proto(tandem_ranks_proto tandem/v1/ranks)
tandem_proto(tandem_health_proto grpc/health/v1/health)

# What router and worker must compute alike. It depends on the standard library alone.
file(GLOB sampling_sources CONFIGURE_DEPENDS sampling/*.cc)
add_library(tandem_sampling STATIC ${sampling_sources})
tandem_library(tandem_wire SOURCES wire.cc DEPS tandem_sampling tandem_worker_proto)

# All that the engine needs of this folder, beside the sampling.
file(GLOB_RECURSE model_file_sources CONFIGURE_DEPENDS model_files/*.cc)
list(FILTER model_file_sources EXCLUDE REGEX "/model_location\\.cc$")  # It starts `tandem pull`.
tandem_library(tandem_files
  SOURCES runtime/files.cc runtime/json_parser.cc ${model_file_sources}
  DEPS absl::crc32c absl::flat_hash_map nlohmann_json::nlohmann_json OpenSSL::Crypto)
target_link_libraries(tandem_files PRIVATE $<BUILD_INTERFACE:Boost::headers>)

tandem_library(tandem_runtime
  SOURCES model_files/model_location.cc runtime/admin_server.cc runtime/command_line.cc
          runtime/file_watch.cc runtime/host_port.cc runtime/listen_on.cc runtime/logging.cc
          runtime/metrics.cc runtime/process.cc runtime/tls.cc
  DEPS absl::log_globals tandem_files Boost::headers OpenSSL::SSL)
target_link_libraries(tandem_runtime PRIVATE prometheus-cpp::core)

tandem_library(tandem_flags SOURCES runtime/flags.cc DEPS CLI11::CLI11 tandem_runtime)
target_compile_definitions(tandem_flags PUBLIC CLI11_COMPILE
                           PRIVATE TANDEM_VERSION="${PROJECT_VERSION}")

tandem_library(tandem_serving SOURCES runtime/serving.cc
  DEPS tandem_health_proto tandem_runtime gRPC::grpc++_reflection absl::log_initialize)
