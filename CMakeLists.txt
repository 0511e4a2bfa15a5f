cmake_minimum_required(VERSION 3.25)
project(Tandem VERSION 0.1.0 LANGUAGES CXX)

option(TANDEM_BUILD_TESTS "Build the tests and benchmarks" ON)
set(TANDEM_CUDA_ROOT "" CACHE PATH "A CUDA toolkit to build the GPU backend with; empty builds none")
set(TANDEM_SANITIZE "" CACHE STRING "address or thread, with clang; see tests/sanitize")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# The compiler must not fuse multiplies and adds by itself: equal bits depend on every fused
# operation being written out.
set(cxx_options -Wall -Wextra -Werror -Wno-sign-compare -Wno-missing-field-initializers
                -ffp-contract=off)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${cxx_options}>")
# The prebuilt Abseil links only with NDEBUG, so use CHECK and never assert.
add_compile_definitions(NDEBUG ABSL_DEFINE_UNQUALIFIED_STATUS_MACROS)
add_link_options(LINKER:--as-needed LINKER:--gc-sections)
# Libraries beside the binaries come first, so that a copy runs where the toolchain is absent.
set(CMAKE_BUILD_RPATH $ORIGIN/../lib)
include_directories(${PROJECT_SOURCE_DIR})

# Most of the time to compile a file goes to its headers and their templates, so the files of one
# target are compiled as one. Their private names therefore must not clash.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_UNITY_BUILD_RELOCATABLE ON)
# GCC takes those files for headers, in which a private type would be a fault.
add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)

if(TANDEM_SANITIZE)
  include(tests/sanitizers.cmake)
endif()

if(TANDEM_CUDA_ROOT)
  set(CMAKE_CUDA_COMPILER ${TANDEM_CUDA_ROOT}/bin/nvcc)
  set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
  # A card without code of its own compiles the last one's PTX at each start, which is slow.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90-real 100-real 120)
  enable_language(CUDA)
endif()

find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(Protobuf CONFIG REQUIRED)
find_package(gRPC CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(Boost CONFIG REQUIRED COMPONENTS url)
find_package(prometheus-cpp CONFIG REQUIRED)

# tandem_library(NAME SOURCES files... DEPS targets...)
function(tandem_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;DEPS" ${ARGN})
  add_library(${name} STATIC ${ARG_SOURCES})
  target_link_libraries(${name} PUBLIC ${ARG_DEPS} absl::check absl::log absl::status
                        absl::status_macros absl::statusor absl::str_format absl::strings
                        Threads::Threads)
endfunction()

# tandem_program(NAME SOURCES files... DEPS targets...) goes to build/bin and into `programs`.
add_custom_target(programs)
function(tandem_program name)
  cmake_parse_arguments(ARG "" "" "SOURCES;DEPS" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE ${ARG_DEPS})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  add_dependencies(programs ${name})
endfunction()

add_subdirectory(proto)
add_subdirectory(kernels)
add_subdirectory(engine)
add_subdirectory(worker)
add_subdirectory(router)
add_subdirectory(deploy/cli)
# Nothing in these runs long enough to repay the time that full optimisation takes to compile.
# Each program calls only part of them, and a section for each function lets the linker drop the rest.
if(NOT TANDEM_SANITIZE)
  foreach(name tandem tandem_cli tandem_flags tandem_health_proto tandem_runtime tandem_serving)
    target_compile_options(${name} PRIVATE -O1 -ffunction-sections)
  endforeach()
endif()
include(deploy/install.cmake)

if(TANDEM_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
