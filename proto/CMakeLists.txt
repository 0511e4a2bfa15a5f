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

add_subdirectory(contract)

tandem_proto(tandem_inference_proto tandem/v1/inference SERVICE)
tandem_proto(tandem_health_proto grpc/health/v1/health)

find_package(OpenSSL REQUIRED)
tandem_library(
  tandem_support
  SOURCES support/admin_server.cc support/files.cc support/hub_cache.cc support/json_parser.cc
          support/logging.cc support/metrics.cc support/model_identity.cc support/model_location.cc
          support/process.cc support/python_json.cc support/socket.cc support/tls.cc
          support/weight_files.cc support/weight_hashes.cc
  DEPS absl::crc32c absl::flat_hash_map absl::log_globals nlohmann_json::nlohmann_json OpenSSL::SSL)
find_package(Boost CONFIG REQUIRED)
target_link_libraries(tandem_support PRIVATE $<BUILD_INTERFACE:Boost::headers>)
tandem_library(tandem_flags SOURCES support/flags.cc DEPS CLI11::CLI11)
target_compile_definitions(tandem_flags PRIVATE TANDEM_VERSION="${PROJECT_VERSION}")

tandem_proto(tandem_worker_proto tandem/v1/worker SERVICE)
tandem_library(tandem_wire SOURCES wire.cc DEPS tandem_contract tandem_worker_proto)
tandem_library(tandem_serving SOURCES serving.cc
  DEPS tandem_health_proto tandem_support gRPC::grpc++_reflection absl::log_globals absl::log_initialize)
