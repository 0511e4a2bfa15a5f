# The page's files go into the program as they are, each as a raw string literal.
file(GLOB page_files CONFIGURE_DEPENDS *.html *.css *.js *.svg)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page_files})
set(entries "")
foreach(path IN LISTS page_files)
  cmake_path(GET path FILENAME name)
  file(READ ${path} text)
  string(APPEND entries "{\"${name}\", R\"page_file(${text})page_file\"},\n")
endforeach()
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/page_files.inc CONTENT "@entries@" @ONLY)

tandem_library(tandem_page SOURCES page.cc DEPS tandem_generation absl::cord)
