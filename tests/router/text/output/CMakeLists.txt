tandem_test(output_test
  SOURCES output_format_test.cc output_parser_test.cc own_notations_test.cc tagged_calls_test.cc
          tagged_grammar_test.cc
  DEPS tandem_grammar tandem_output)
target_compile_definitions(output_test PRIVATE TEMPLATES_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}")
