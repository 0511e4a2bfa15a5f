# Runs at install time: copies the libraries under `toolchain` that `binary` loads. It asks the
# dynamic linker, since CMake's own search prefers the system's copy of a library to the toolchain's.

execute_process(COMMAND ldd ${binary} OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "=> [^\n]* \\(0x" entries "${listing}")
foreach(entry IN LISTS entries)
  string(REGEX REPLACE "^=> (.*) \\(0x$" "\\1" path "${entry}")
  cmake_path(IS_PREFIX toolchain "${path}" NORMALIZE ours)
  if(ours AND NOT path MATCHES "/libicudata")  # See empty_icu_data.cc.
    file(REAL_PATH "${path}" real)
    cmake_path(GET path FILENAME name)
    file(INSTALL "${real}" DESTINATION "${CMAKE_INSTALL_PREFIX}/lib" RENAME ${name})
    if(CMAKE_INSTALL_DO_STRIP)
      execute_process(COMMAND ${strip} "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/lib/${name}"
                      COMMAND_ERROR_IS_FATAL ANY)
    endif()
  endif()
endforeach()
