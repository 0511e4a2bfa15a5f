find_library(UTF8PROC_LIBRARY utf8proc REQUIRED)

# Each file in formats/ becomes a string literal.
foreach(name deepseek_v3 deepseek_v31 deepseek_v32 deepseek_v4 kimi_k3 mistral)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS formats/${name}.jinja)
  file(READ formats/${name}.jinja source)
  file(CONFIGURE OUTPUT generated/formats/${name}.inc CONTENT [[R"jinja(@source@)jinja"]] @ONLY)
endforeach()

tandem_library(tandem_template
  SOURCES built_in_formats.cc chat_template.cc filters.cc format.cc interpreter.cc lexer.cc
          methods.cc number_text.cc operators.cc parser.cc patterns.cc predicates.cc
          python_strings.cc template_files.cc text.cc typescript_tools.cc value.cc
  DEPS tandem_files absl::cleanup absl::int128 ${UTF8PROC_LIBRARY})
target_include_directories(tandem_template PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
