find_package(pcre2 CONFIG REQUIRED COMPONENTS 8BIT)

file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS *.cc)
tandem_library(tandem_engine SOURCES ${engine_sources}
  DEPS tandem_files tandem_sampling absl::crc32c pcre2::pcre2-8-shared)
target_link_libraries(tandem_engine PRIVATE $<BUILD_INTERFACE:Boost::headers>)
