# What `cmake --install` puts where. The programs find their libraries by a relative path, so the
# result can be moved, and needs neither the checkout nor the toolchain.

# It has a folder of its own, so that in a shared prefix no other program takes it for ICU's.
find_package(ICU REQUIRED COMPONENTS data)
add_library(empty_icu_data SHARED ${CMAKE_CURRENT_LIST_DIR}/empty_icu_data.cc)
target_include_directories(empty_icu_data SYSTEM PRIVATE ${ICU_INCLUDE_DIRS})
string(REGEX MATCH "^[0-9]+" icu_major ${ICU_VERSION})
set_target_properties(empty_icu_data PROPERTIES OUTPUT_NAME icudata SUFFIX .so.${icu_major}
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/tandem
                      SKIP_BUILD_RPATH ON)
add_dependencies(tandem empty_icu_data)

# `tandem` is in both components: it downloads models for the other two.
function(tandem_component name)
  foreach(target tandem ${ARGN})
    # Otherwise CMake pads the build's rpath with an empty entry, which means the current folder.
    set_target_properties(${target} PROPERTIES INSTALL_RPATH $ORIGIN/../lib
                          BUILD_WITH_INSTALL_RPATH ON)
    install(TARGETS ${target} RUNTIME DESTINATION bin COMPONENT ${name}
            LIBRARY DESTINATION lib COMPONENT ${name})
    install(CODE "set(binary \"$<TARGET_FILE:${target}>\")
                  set(toolchain \"${CMAKE_PREFIX_PATH}\")
                  set(strip \"${CMAKE_STRIP}\")
                  include(\"${CMAKE_CURRENT_FUNCTION_LIST_DIR}/install_libraries.cmake\")"
            COMPONENT ${name})
  endforeach()
  set_property(TARGET tandem APPEND PROPERTY INSTALL_RPATH $ORIGIN/../lib/tandem)
  install(TARGETS empty_icu_data LIBRARY DESTINATION lib/tandem COMPONENT ${name})
endfunction()

tandem_component(router tandem-router)
tandem_component(worker tandem-worker)
if(TARGET tandem_cuda)
  tandem_component(worker tandem_cuda)
endif()
install(PROGRAMS ${CMAKE_CURRENT_LIST_DIR}/tandem-ranks DESTINATION bin COMPONENT worker)

# The engine, its CPU backend and the samplers, for find_package(Tandem).
foreach(name sampling files cpu engine samplers)
  add_library(Tandem::${name} ALIAS tandem_${name})
  set_target_properties(tandem_${name} PROPERTIES EXPORT_NAME ${name})
  # The headers' own arithmetic must keep its bits too.
  target_compile_options(tandem_${name} INTERFACE $<INSTALL_INTERFACE:-ffp-contract=off>)
  target_compile_features(tandem_${name} INTERFACE $<INSTALL_INTERFACE:cxx_std_20>)
  target_compile_definitions(tandem_${name} INTERFACE
    "$<INSTALL_INTERFACE:NDEBUG;ABSL_DEFINE_UNQUALIFIED_STATUS_MACROS>")
  install(TARGETS tandem_${name} EXPORT Tandem ARCHIVE DESTINATION lib COMPONENT library
          INCLUDES DESTINATION include/tandem)
  # CMake strips programs and shared libraries, but not static ones.
  install(CODE "if(CMAKE_INSTALL_DO_STRIP)
                  execute_process(COMMAND \"${CMAKE_STRIP}\" --strip-unneeded
                    \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/lib/libtandem_${name}.a\"
                    COMMAND_ERROR_IS_FATAL ANY)
                endif()"
          COMPONENT library)
endforeach()
foreach(folder engine kernels proto/model_files proto/runtime proto/sampling router/sampling)
  install(DIRECTORY ${folder}/ DESTINATION include/tandem/${folder} COMPONENT library
          FILES_MATCHING PATTERN *.h REGEX "/(cuda|vector)$" EXCLUDE)
endforeach()
include(CMakePackageConfigHelpers)
write_basic_package_version_file(TandemConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT Tandem NAMESPACE Tandem:: FILE TandemTargets.cmake DESTINATION lib/cmake/Tandem
        COMPONENT library)
install(FILES deploy/TandemConfig.cmake ${PROJECT_BINARY_DIR}/TandemConfigVersion.cmake
        DESTINATION lib/cmake/Tandem COMPONENT library)
install(DIRECTORY proto/tandem DESTINATION share/tandem/proto COMPONENT library
        FILES_MATCHING PATTERN inference.proto)

foreach(component router worker)
  install(FILES LICENSE NOTICE DESTINATION share/tandem COMPONENT ${component})
  install(CODE "set(toolchain \"${CMAKE_PREFIX_PATH}\")
                set(cuda \"${TANDEM_CUDA_ROOT}\")
                include(\"${CMAKE_CURRENT_LIST_DIR}/install_licenses.cmake\")"
          COMPONENT ${component})
endforeach()

set(CPACK_GENERATOR TGZ)
set(CPACK_PACKAGE_FILE_NAME tandem-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_STRIP_FILES ON)
include(CPack)
