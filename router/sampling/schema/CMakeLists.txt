tandem_library(tandem_schema
  SOURCES json_values.cc output_schemas.cc schema_document.cc schema_formats.cc schema_pattern.cc
          schema_references.cc schema_syntax.cc schema_validator.cc
  DEPS tandem_files tandem_tokenizer absl::flat_hash_map absl::flat_hash_set Boost::url)
