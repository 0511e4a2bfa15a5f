tandem_test(latency_test SOURCES latency_test.cc DEPS tandem_cli)

# Calls LocateModel as a router or a worker does, for tests/e2e/test_hub.py.
add_executable(locate_model locate_model.cc)
target_link_libraries(locate_model PRIVATE tandem_runtime)
