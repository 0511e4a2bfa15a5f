find_package(hwy CONFIG REQUIRED)

file(GLOB cpu_sources CONFIGURE_DEPENDS cpu/*.cc)
tandem_library(tandem_cpu SOURCES ${cpu_sources} DEPS tandem_sampling hwy::hwy)
set_source_files_properties(cpu/vector_targets.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# That leaves SSE2, AVX2, and AVX-512 alone, with VNNI and with bfloat16: the other targets add nothing
# that these kernels use. Tiles are arrays, which scalable vectors
# forbid.
target_compile_definitions(tandem_cpu PUBLIC
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_SPR|HWY_AVX10_2|HWY_ALL_SVE)")

tandem_library(tandem_cuda_loader SOURCES cuda_module.cc DEPS ${CMAKE_DL_LIBS})
target_compile_definitions(tandem_cuda_loader PRIVATE TANDEM_VERSION="${PROJECT_VERSION}")
if(CMAKE_CUDA_COMPILER)
  add_subdirectory(cuda)
endif()
