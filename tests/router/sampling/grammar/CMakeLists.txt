add_executable(grammar_driver grammar_driver.cc)
target_link_libraries(grammar_driver PRIVATE tandem_grammar nlohmann_json::nlohmann_json)

tandem_test(grammar_test SOURCES grammar_test.cc DEPS tandem_grammar)
