tandem_test(sampling_test SOURCES sampling_test.cc DEPS tandem_sampling)
tandem_test(model_identity_test SOURCES model_identity_test.cc DEPS tandem_files)
tandem_test(runtime_test
  SOURCES admin_server_test.cc metrics_test.cc process_test.cc ../router/api/http/test_client.cc
  DEPS tandem_runtime)

add_executable(model_identity_driver model_identity_driver.cc)
target_link_libraries(model_identity_driver PRIVATE tandem_files)
