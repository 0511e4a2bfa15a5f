tandem_library(tandem_plain_backend SOURCES plain_backend.cc DEPS tandem_cpu)
tandem_test(kernels_test SOURCES backend_test.cc host_test.cc DEPS tandem_plain_backend)
target_compile_options(kernels_test PRIVATE -O1)  # It makes millions of random values.
