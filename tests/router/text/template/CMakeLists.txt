add_executable(render_driver render_driver.cc)
target_link_libraries(render_driver PRIVATE tandem_template)
target_compile_options(render_driver PRIVATE -O0)

add_executable(chat_template_test chat_template_test.cc)
target_link_libraries(chat_template_test PRIVATE tandem_template GTest::gmock_main)
target_compile_options(chat_template_test PRIVATE -O0)
add_test(NAME chat_template_test COMMAND chat_template_test --gtest_brief=1)
set_tests_properties(chat_template_test PROPERTIES TIMEOUT 600)
