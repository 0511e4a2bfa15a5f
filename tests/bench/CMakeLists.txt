add_executable(machine_limits machine_limits.cc)
target_link_libraries(machine_limits PRIVATE tandem_cpu)

add_executable(engine_speed engine_speed.cc)
target_link_libraries(engine_speed PRIVATE tandem_device tandem_engine tandem_kernel_check
                      absl::flags absl::flags_parse)

add_executable(kernel_speed kernel_speed.cc)
target_link_libraries(kernel_speed PRIVATE tandem_device tandem_kernel_check
                      absl::flags absl::flags_parse)

if(NOT TANDEM_SANITIZE)
  add_test(NAME kernel_speed_runs
           COMMAND kernel_speed product,1,1,2,64,64,0 norm,1,1,2,64 attention,1,1,2,1,20,2,1,16)
endif()

add_executable(layer_speed layer_speed.cc)
target_link_libraries(layer_speed PRIVATE tandem_cpu tandem_engine absl::flags absl::flags_parse)

add_executable(scripted_workers scripted_workers.cc)
target_link_libraries(scripted_workers PRIVATE tandem_files tandem_worker_proto absl::flags absl::flags_parse)
