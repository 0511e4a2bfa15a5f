# Runs at install time: copies the licence texts of the packages under `toolchain` and `cuda` whose
# libraries were installed, or whose code is compiled in.

set(also_wanted "^(binutils_impl_linux-64|cli11|cuda-cudart|cutlass|libboost-headers|nlohmann_json)-[0-9]")
file(GLOB installed RELATIVE "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}"
     "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/lib/*.so*")
foreach(prefix IN ITEMS ${toolchain} ${cuda})
  file(GLOB records "${prefix}/conda-meta/*.json")
  foreach(record IN LISTS records)
    cmake_path(GET record STEM LAST_ONLY package)
    file(STRINGS "${record}" libraries REGEX "^ *\"lib/[^/]*\\.so[^/]*\",?$")
    list(TRANSFORM libraries REPLACE "[ \",]" "")
    set(others ${libraries})
    list(REMOVE_ITEM others ${installed} "")
    if("${others}" STREQUAL "${libraries}" AND NOT package MATCHES "${also_wanted}")
      continue()
    endif()
    file(STRINGS "${record}" line REGEX "\"extracted_package_dir\"")
    string(REGEX REPLACE "^.*: \"(.*)\",?$" "\\1/info/licenses/" texts "${line}")
    if(package MATCHES "^lib(gcc|stdcxx)-")  # These install their own.
      set(texts "${prefix}/share/licenses/gcc-libs/")
    endif()
    if(package MATCHES "^binutils_impl")  # For the GPL's text, which those two lack.
      set(package GPL-3.0)
      string(APPEND texts COPYING3)
    endif()
    if(EXISTS "${texts}")
      file(INSTALL "${texts}" DESTINATION "${CMAKE_INSTALL_PREFIX}/share/tandem/licenses/${package}")
    else()
      message(WARNING "${package} has no licence text in the package cache")
    endif()
  endforeach()
endforeach()
