# The operation tests without a sanitizer, for a real GPU.
add_executable(gpu_kernels_test fast_kernels_test.cc)
target_link_libraries(gpu_kernels_test PRIVATE tandem_cuda_subjects tandem_kernel_check
                      tandem_operation_tests GTest::gmock_main)
add_test(NAME emulated_fast_kernels_test
         COMMAND gpu_kernels_test --gtest_brief=1 --gtest_filter=*.FastKernels*/cuda_bf16)
set_tests_properties(emulated_fast_kernels_test PROPERTIES TIMEOUT 600
  ENVIRONMENT "TANDEM_CUDA_MODULE=$<TARGET_FILE:tandem_cuda_emulated>;TANDEM_EMULATOR_CARD=h100")

# Only sm_90a has wgmma. Other cards compile the PTX.
add_executable(hardware_probe hardware_probe.cu)
set_target_properties(hardware_probe PROPERTIES CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static
                      CUDA_ARCHITECTURES "80;90a-real")
add_executable(emulated_hardware_probe emulated_hardware_probe.cc)
target_link_libraries(emulated_hardware_probe PRIVATE emulated_primitives tandem_emulator)
set_property(TARGET emulated_hardware_probe APPEND PROPERTY BUILD_RPATH $ORIGIN/../testlib)

# What tests/gpu/pack takes. The emulator is there so that the same pack can be rehearsed.
set(contents tandem-router tandem-worker tandem_cuda gpu_kernels_test engine_speed kernel_speed
             hardware_probe tandem_cuda_emulated tandem_emulator emulated_nccl
             emulated_hardware_probe)
add_custom_target(gpu_pack_contents DEPENDS ${contents})
list(TRANSFORM contents REPLACE ".+" "$<PATH:RELATIVE_PATH,$<TARGET_FILE:\\0>,${PROJECT_SOURCE_DIR}>\n")
file(GENERATE OUTPUT ${PROJECT_BINARY_DIR}/gpu_pack_contents.txt CONTENT "$<JOIN:${contents},>")
