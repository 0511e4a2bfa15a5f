find_package(Boost CONFIG REQUIRED)

tandem_library(
  tandem_http
  SOURCES errors.cc http_connection.cc http_server.cc json_field.cc openai_api.cc reply_writer.cc
          request_reader.cc
  DEPS tandem_inference tandem_support tandem_tokenizer Boost::headers absl::flat_hash_map absl::random_random)
