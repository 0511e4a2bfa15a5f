find_library(UTF8PROC_LIBRARY utf8proc REQUIRED)

tandem_library(tandem_template
  SOURCES chat_template.cc filters.cc format.cc interpreter.cc lexer.cc methods.cc operators.cc
          parser.cc text.cc value.cc
  DEPS tandem_support absl::cleanup absl::int128 ${UTF8PROC_LIBRARY})
