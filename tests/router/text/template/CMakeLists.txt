add_executable(render_driver render_driver.cc)
target_link_libraries(render_driver PRIVATE tandem_output)
target_compile_options(render_driver PRIVATE -O0)

tandem_test(chat_template_test SOURCES chat_template_test.cc DEPS tandem_template)
