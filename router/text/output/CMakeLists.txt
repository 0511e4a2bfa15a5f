tandem_library(tandem_output
  SOURCES json_calls.cc output_format.cc output_grammar.cc output_parser.cc special_markers.cc
          tools.cc
  DEPS tandem_support tandem_template tandem_tokenizer absl::flat_hash_set)
