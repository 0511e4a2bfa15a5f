file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS *.cc)
tandem_library(tandem_engine SOURCES ${engine_sources} DEPS tandem_contract tandem_support absl::crc32c)
