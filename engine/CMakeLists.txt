file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS *.cc)
tandem_library(tandem_engine SOURCES ${engine_sources} DEPS tandem_sampling tandem_files absl::crc32c)
