add_executable(latency_test latency_test.cc)
target_link_libraries(latency_test PRIVATE tandem_cli GTest::gmock_main)
add_test(NAME latency_test COMMAND latency_test --gtest_brief=1)

# Calls LocateModel as a router or a worker does, for tests/e2e/test_hub.py.
add_executable(locate_model locate_model.cc)
target_link_libraries(locate_model PRIVATE tandem_support)
