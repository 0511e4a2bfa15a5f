find_library(PCRE2_LIBRARY pcre2-8 REQUIRED)
find_library(UTF8PROC_LIBRARY utf8proc REQUIRED)

tandem_library(tandem_tokenizer
  SOURCES added_token_files.cc added_tokens.cc bpe.cc detokenizer.cc pattern.cc pipeline.cc
          stop_matcher.cc tekken.cc tiktoken.cc tokenizer.cc tokenizer_files.cc tokenizer_json.cc
          unicode.cc
  DEPS tandem_files absl::flat_hash_map absl::flat_hash_set ${PCRE2_LIBRARY} ${UTF8PROC_LIBRARY})
