add_executable(tokenizer_driver tokenizer_driver.cc)
target_link_libraries(tokenizer_driver PRIVATE tandem_tokenizer)

add_executable(tokenizer_test stop_matcher_test.cc tokenizer_test.cc)
target_link_libraries(tokenizer_test PRIVATE tandem_tokenizer GTest::gmock_main)
target_compile_options(tokenizer_test PRIVATE -O0)
add_test(NAME tokenizer_test COMMAND tokenizer_test --gtest_brief=1)
set_tests_properties(tokenizer_test PROPERTIES TIMEOUT 600)
