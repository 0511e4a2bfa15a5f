tandem_library(tandem_output
  SOURCES json_calls.cc output_format.cc output_grammar.cc output_parser.cc tools.cc
  DEPS tandem_support tandem_template absl::flat_hash_set)
