# Host code (.cc) is compiled once, for the real library and for the emulated ones in tests/.
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS *.cc)
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS *.cu)
file(GLOB hopper_sources CONFIGURE_DEPENDS hopper/*.cu)
list(REMOVE_ITEM kernel_sources ${hopper_sources})
set(TANDEM_CUDA_KERNELS ${kernel_sources} CACHE INTERNAL "")

find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${TANDEM_CUDA_ROOT}/include REQUIRED)
# Only this header, since its folder may hold other libraries' too.
configure_file(${NCCL_INCLUDE_DIR}/nccl.h include/nccl.h COPYONLY)
add_library(tandem_cuda_headers INTERFACE)
target_include_directories(tandem_cuda_headers SYSTEM INTERFACE
  ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ${CMAKE_CURRENT_BINARY_DIR}/include)

add_library(tandem_cuda_host OBJECT ${host_sources})
target_compile_definitions(tandem_cuda_host PRIVATE TANDEM_VERSION="${PROJECT_VERSION}")
target_link_libraries(tandem_cuda_host PUBLIC tandem_cuda_headers absl::check absl::log absl::status
                      absl::status_macros absl::statusor absl::strings absl::synchronization
                      ${CMAKE_DL_LIBS})
set_target_properties(tandem_cuda_host PROPERTIES POSITION_INDEPENDENT_CODE ON
                      CXX_VISIBILITY_PRESET hidden)

# Only sm_90a has wgmma, and its code runs on no other card.
add_library(tandem_cuda_hopper OBJECT ${hopper_sources})
find_path(CUTLASS_INCLUDE_DIR cutlass/cutlass.h HINTS ${TANDEM_CUDA_ROOT}/include REQUIRED)
target_include_directories(tandem_cuda_hopper SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR})
target_link_libraries(tandem_cuda_hopper PRIVATE absl::statusor)
set_target_properties(tandem_cuda_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real
                      POSITION_INDEPENDENT_CODE ON)

add_library(tandem_cuda MODULE ${kernel_sources})
target_link_libraries(tandem_cuda PRIVATE tandem_cuda_host tandem_cuda_hopper)
target_link_options(tandem_cuda PRIVATE LINKER:--no-undefined)
target_compile_options(tandem_cuda PRIVATE -lineinfo)
set_target_properties(tandem_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

# As on the host, nothing is fused unless it is written so. A register spill fails the build.
foreach(target tandem_cuda tandem_cuda_hopper)
  target_compile_options(${target} PRIVATE -fmad=false --expt-relaxed-constexpr
                         -Xfatbin=-compress-all --compress-mode=size
                         --Werror=all-warnings -Xptxas=--warn-on-spills,--warning-as-error)
  set_target_properties(${target} PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden
                        UNITY_BUILD OFF)
endforeach()
add_dependencies(programs tandem_cuda)

# The module looks for NCCL beside itself first.
find_file(NCCL_LIBRARY libnccl.so.2 HINTS ${TANDEM_CUDA_ROOT}/lib)
if(NCCL_LIBRARY)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
  file(CREATE_LINK ${NCCL_LIBRARY} ${PROJECT_BINARY_DIR}/lib/libnccl.so.2 SYMBOLIC)
endif()
