file(GLOB plain_sources CONFIGURE_DEPENDS plain/*.cc)
tandem_library(tandem_plain_backend SOURCES ${plain_sources} DEPS tandem_cpu)

# The tests of every operation, which each backend's test program links.
file(GLOB operation_tests CONFIGURE_DEPENDS ops/*.cc)
add_library(tandem_operation_tests OBJECT ${operation_tests})
target_link_libraries(tandem_operation_tests PUBLIC tandem_plain_backend GTest::gmock)
target_compile_options(tandem_operation_tests PRIVATE -O1)  # They make millions of random values.

tandem_test(kernels_test SOURCES cpu_subjects.cc host_test.cc targets_test.cc
  DEPS tandem_operation_tests absl::crc32c)

add_library(tandem_cuda_subjects OBJECT cuda_sizes_test.cc cuda_subjects.cc)
target_link_libraries(tandem_cuda_subjects PUBLIC tandem_cuda_loader tandem_plain_backend GTest::gmock)
target_compile_options(tandem_cuda_subjects PRIVATE -O1)
