find_package(CURL REQUIRED)
find_package(OpenSSL REQUIRED)

tandem_library(
  tandem_cli
  SOURCES bench.cc client.cc converse.cc draft_choice.cc http.cc hub.cc interrupts.cc latency.cc
          progress_bar.cc pull.cc serve.cc status.cc
  DEPS tandem_health_proto tandem_inference_proto tandem_support CURL::libcurl OpenSSL::Crypto
       utf8_range::utf8_validity)
target_link_libraries(tandem_cli PRIVATE tandem_cpu)  # To count cores as a worker does.
tandem_program(tandem SOURCES main.cc DEPS tandem_cli tandem_flags absl::log_initialize)
