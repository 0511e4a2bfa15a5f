tandem_library(tandem_output
  SOURCES argument_value.cc channel_splitter.cc gemma_arguments.cc general_tools.cc history.cc
          json_calls.cc json_parser.cc message_rules.cc output_format.cc output_grammar.cc
          output_parser.cc reasoning_calls.cc special_markers.cc tagged_formats.cc
          tagged_grammar.cc tagged_parser.cc tools.cc
  DEPS tandem_files tandem_template tandem_tokenizer absl::flat_hash_map absl::flat_hash_set)
