find_package(Boost CONFIG REQUIRED COMPONENTS context)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/testlib)
# Only what is built here may find the stand-ins, lest a real GPU be given the emulator's NCCL.
list(APPEND CMAKE_BUILD_RPATH $ORIGIN/../testlib)

# Stands in for the CUDA runtime and the hardware.
add_library(tandem_emulator SHARED card.cc grid.cc memory.cc runtime.cc tensor_core.cc
            warp_operations.cc)
target_link_libraries(tandem_emulator PUBLIC tandem_cuda_headers Boost::context)
target_compile_options(tandem_emulator PRIVATE -O3 -fno-semantic-interposition)

add_executable(tensor_core_driver tensor_core_driver.cc)
target_link_libraries(tensor_core_driver PRIVATE tandem_emulator)

# Stands in for libnccl.so.2, beside the modules that load it.
add_library(emulated_nccl SHARED nccl.cc)
target_link_libraries(emulated_nccl PRIVATE tandem_emulator)
set_target_properties(emulated_nccl PROPERTIES OUTPUT_NAME nccl SUFFIX .so.2)

# Fibers have their own stacks, which ASan's fake ones would not follow.
set(sanitizers -fsanitize=address,alignment -fno-sanitize-recover=all)
set(sanitized -O1 -g1 ${sanitizers} --param=asan-use-after-return=0)

add_library(emulated_primitives INTERFACE)
target_compile_definitions(emulated_primitives INTERFACE
  "TANDEM_EMULATED_PRIMITIVES=\"tests/emulator/primitives.h\"")

# emulated_kernels(NAME SOURCES files... OPTIONS flags...) compiles .cu files for the host.
function(emulated_kernels name)
  cmake_parse_arguments(ARG "" "" "SOURCES;OPTIONS" ${ARGN})
  set_source_files_properties(${ARG_SOURCES} PROPERTIES LANGUAGE CXX)
  add_library(${name} STATIC ${ARG_SOURCES})
  target_compile_options(${name} PRIVATE -fno-strict-aliasing ${ARG_OPTIONS})
  target_link_libraries(${name} PRIVATE absl::statusor emulated_primitives tandem_cuda_headers)
  # Apart, as nvcc compiles them, and so that a planted fault can replace one.
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden
                        UNITY_BUILD OFF)
endfunction()

# emulated_module(NAME kernels...) is a twin of libtandem_cuda.so. The first kernels found win.
function(emulated_module name)
  add_library(${name} MODULE)
  target_link_libraries(${name} PRIVATE tandem_cuda_host ${ARGN} tandem_emulator)
endfunction()

emulated_kernels(optimised_kernels SOURCES ${TANDEM_CUDA_KERNELS} hopper_calls.cc)
emulated_module(tandem_cuda_emulated optimised_kernels)
add_dependencies(tandem_cuda_emulated emulated_nccl)
emulated_kernels(checked_kernels SOURCES ${TANDEM_CUDA_KERNELS} hopper_calls.cc OPTIONS ${sanitized})
emulated_module(tandem_cuda_checked checked_kernels)

# The operation tests, under ASan, on the module that TANDEM_CUDA_MODULE names.
add_executable(checked_kernels_test)
target_link_libraries(checked_kernels_test PRIVATE tandem_cuda_subjects tandem_operation_tests
                      GTest::gmock_main)
target_link_options(checked_kernels_test PRIVATE ${sanitizers} LINKER:--no-as-needed)
add_dependencies(checked_kernels_test tandem_cuda_checked)
foreach(precision f32 bf16)
  add_test(NAME emulated_${precision}_test
           COMMAND checked_kernels_test --gtest_brief=1 --gtest_filter=*/cuda_${precision})
  set_tests_properties(emulated_${precision}_test PROPERTIES TIMEOUT 900 COST 100
    ENVIRONMENT "TANDEM_CUDA_MODULE=$<TARGET_FILE:tandem_cuda_checked>;TANDEM_EMULATOR_CARD=l4")
endforeach()
# With more shared memory, attention takes more stages and warps.
add_test(NAME emulated_h100_test
         COMMAND checked_kernels_test --gtest_brief=1 --gtest_filter=*.Attention/cuda_f32)
set_tests_properties(emulated_h100_test PROPERTIES TIMEOUT 900
  ENVIRONMENT "TANDEM_CUDA_MODULE=$<TARGET_FILE:tandem_cuda_checked>;TANDEM_EMULATOR_CARD=h100")

# plant_fault(NAME FILE RIGHT WRONG TEST) shows that the operation test TEST catches a fault.
function(plant_fault name file right wrong test)
  set(source ${PROJECT_SOURCE_DIR}/kernels/cuda/${file})
  set(script ${CMAKE_CURRENT_SOURCE_DIR}/plant_fault.cmake)
  add_custom_command(OUTPUT ${name}.cu DEPENDS ${source} ${script} VERBATIM
    COMMAND ${CMAKE_COMMAND} -DSOURCE=${source} -DOUTPUT=${name}.cu "-DRIGHT=${right}"
            "-DWRONG=${wrong}" -P ${script})
  emulated_kernels(${name}_kernel SOURCES ${CMAKE_CURRENT_BINARY_DIR}/${name}.cu OPTIONS ${sanitized})
  emulated_module(${name} "$<LINK_LIBRARY:WHOLE_ARCHIVE,${name}_kernel>" checked_kernels)
  add_test(NAME catches_${name}
           COMMAND checked_kernels_test --gtest_brief=1 --gtest_filter=*.${test}/cuda_bf16)
  set_tests_properties(catches_${name} PROPERTIES
    ENVIRONMENT TANDEM_CUDA_MODULE=$<TARGET_FILE:${name}>
    PASS_REGULAR_EXPRESSION "Value of: Near|a write past the tensor|ERROR: AddressSanitizer: use-after-poison")
endfunction()

plant_fault(missing_barrier products/narrow_kernel.cu "SyncBlock()" "" StepsAfterAProduct)
plant_fault(index_off_by_one row_ops.cu "row >= p.out.rows" "row > p.out.rows" RowOperations)
plant_fault(swapped_fragment attention/attention_kernel.cu "keys.at[0], keys.at[1]"
            "keys.at[1], keys.at[0]" Attention)

tandem_test(cuda_step_test SOURCES card_test.cc fast_kernels_test.cc launches_test.cc overlap_test.cc
            step_test.cc
            DEPS tandem_cpu tandem_device tandem_emulator tandem_kernel_check tandem_plain_backend
                 tandem_random_mixes tandem_scheduler
                 tandem_tiny_engine)
add_dependencies(cuda_step_test tandem_cuda_emulated)
