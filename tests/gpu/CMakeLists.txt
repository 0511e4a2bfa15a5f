# The operation tests without a sanitizer, for a real GPU.
add_executable(gpu_kernels_test)
target_link_libraries(gpu_kernels_test PRIVATE tandem_cuda_subjects tandem_operation_tests
                      GTest::gmock_main)

# What tests/gpu/pack takes. The emulator is there so that the same pack can be rehearsed.
set(contents tandem-router tandem-worker tandem_cuda gpu_kernels_test engine_speed product_speed
             tandem_cuda_emulated tandem_emulator emulated_nccl)
add_custom_target(gpu_pack_contents DEPENDS ${contents})
list(TRANSFORM contents REPLACE ".+" "$<PATH:RELATIVE_PATH,$<TARGET_FILE:\\0>,${PROJECT_SOURCE_DIR}>\n")
file(GENERATE OUTPUT ${PROJECT_BINARY_DIR}/gpu_pack_contents.txt CONTENT "$<JOIN:${contents},>")
