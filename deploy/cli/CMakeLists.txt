find_package(CURL REQUIRED)
find_library(LIBEDIT edit REQUIRED)
find_path(LIBEDIT_HEADERS histedit.h REQUIRED)

file(GLOB cli_sources CONFIGURE_DEPENDS *.cc records/*.cc)
list(FILTER cli_sources EXCLUDE REGEX "/main\\.cc$")
tandem_library(tandem_cli
  SOURCES ${cli_sources}
  DEPS tandem_health_proto tandem_inference_proto tandem_runtime CURL::libcurl OpenSSL::Crypto
       utf8_range::utf8_validity)
target_link_libraries(tandem_cli PRIVATE tandem_cpu)  # To count cores as a worker does.
target_link_libraries(tandem_cli PRIVATE tandem_engine)  # To judge a model before its download.
target_link_libraries(tandem_cli PRIVATE ${LIBEDIT})
target_include_directories(tandem_cli SYSTEM PRIVATE ${LIBEDIT_HEADERS})
tandem_program(tandem SOURCES main.cc DEPS tandem_cli tandem_flags absl::log_initialize)
