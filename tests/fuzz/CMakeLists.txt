tandem_library(tandem_fuzz_support SOURCES fuzz.cc DEPS tandem_generation)
target_compile_options(tandem_fuzz_support PRIVATE -O0)
add_library(tandem_fuzz_mutator OBJECT mutator.cc)

# Each fuzzer's seeds are gathered in build/address/seeds/NAME.
set(seeds ${PROJECT_BINARY_DIR}/seeds)
file(COPY seeds DESTINATION ${PROJECT_BINARY_DIR} PATTERN *.txtpb EXCLUDE)
file(GLOB configs ../engine/configs/*.json)
file(COPY ${configs} DESTINATION ${seeds}/config)
file(GLOB templates ../router/text/output/*.jinja ../../router/text/template/formats/*.jinja)
file(COPY ${templates} DESTINATION ${seeds}/jinja)
foreach(message SessionRequest SessionResponse)
  execute_process(
    COMMAND ${CMAKE_PREFIX_PATH}/bin/protoc --encode tandem.v1.${message} tandem/v1/worker.proto
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/proto OUTPUT_FILE ${seeds}/worker_messages/${message}
    INPUT_FILE ${CMAKE_CURRENT_SOURCE_DIR}/seeds/worker_messages/${message}.txtpb
    COMMAND_ERROR_IS_FATAL ANY)
endforeach()

# tandem_fuzzer(NAME targets...). Other builds only compile it, for the linter.
function(tandem_fuzzer name)
  if(TANDEM_SANITIZE STREQUAL "address")
    add_executable(fuzz_${name} ${name}.cc)
    target_link_libraries(fuzz_${name} PRIVATE sanitizer_options tandem_fuzz_mutator -fsanitize=fuzzer)
    add_dependencies(unit_tests fuzz_${name})
    add_test(NAME fuzz_${name} COMMAND fuzz_${name} -runs=0 -timeout=120 ${seeds}/${name})
  else()
    add_library(fuzz_${name} OBJECT ${name}.cc)
  endif()
  target_compile_options(fuzz_${name} PRIVATE -O0)
  target_link_libraries(fuzz_${name} PRIVATE tandem_fuzz_support ${ARGN})
endfunction()

tandem_fuzzer(config tandem_cpu tandem_engine)
tandem_fuzzer(gguf tandem_cpu tandem_engine)
tandem_fuzzer(http_body tandem_http)
tandem_fuzzer(jinja)
tandem_fuzzer(safetensors tandem_engine)
tandem_fuzzer(tokenizer)
tandem_fuzzer(tool_calls)
tandem_fuzzer(worker_messages tandem_scheduler tandem_tiny_engine)
