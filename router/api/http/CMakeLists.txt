find_package(Boost CONFIG REQUIRED)

tandem_library(
  tandem_http
  SOURCES completion_reply.cc constraint_reader.cc errors.cc foreign_fields.cc http_connection.cc
          http_server.cc json_field.cc logprobs_writer.cc openai_api.cc reply_writer.cc
          request_reader.cc
  DEPS tandem_inference tandem_origins tandem_support tandem_tokenizer Boost::headers absl::cord
       absl::flat_hash_map absl::random_random)
