set(TANDEM_XGRAMMAR_DIR "" CACHE PATH "XGrammar's unpacked source archive; downloaded if empty")
set(xgrammar ${TANDEM_XGRAMMAR_DIR})
if(NOT xgrammar)
  execute_process(COMMAND bash -c "source deploy/setup.sh && xgrammar_source"
                  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE xgrammar
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
               ${PROJECT_SOURCE_DIR}/deploy/setup.sh)
endif()

# XGrammar's own CMake files force -Werror, link-time optimisation and Python bindings.
file(GLOB xgrammar_sources ${xgrammar}/cpp/*.cc ${xgrammar}/cpp/converter_ext/*.cc
     ${xgrammar}/cpp/support/*.cc)

include(xgrammar_patches.cmake)

# The converters run once for a grammar and never for a token, so they are optimised less, which
# shortens the build. minimax_m3.cc stays apart from them, since it repeats one of their private names.
set(converters ${xgrammar_sources})
list(FILTER converters INCLUDE REGEX "(_converter|/structural_tag|/testing|/converter_ext/[^/]*)\\.cc$")
list(FILTER converters EXCLUDE REGEX "/minimax_m3\\.cc$")
list(REMOVE_ITEM xgrammar_sources ${converters})
add_library(xgrammar_converters OBJECT ${converters})
if(NOT TANDEM_SANITIZE)
  target_compile_options(xgrammar_converters PRIVATE -O1 -ffunction-sections)
endif()
add_library(xgrammar STATIC ${xgrammar_sources} $<TARGET_OBJECTS:xgrammar_converters>)
if(NOT TANDEM_SANITIZE)
  target_compile_options(xgrammar PRIVATE -ffunction-sections)  # Lets the linker drop what we never call.
endif()

foreach(name xgrammar xgrammar_converters)
  target_include_directories(${name} SYSTEM PUBLIC ${xgrammar}/include
                             ${xgrammar}/3rdparty/dlpack/include ${xgrammar}/3rdparty/picojson)
  target_include_directories(${name} PRIVATE ${xgrammar}/cpp)
  # XGRAMMAR_LOG_CUSTOMIZE sends its log lines to functions that we define. Our files that include
  # its inner headers need the same settings.
  target_compile_definitions(${name} PUBLIC XGRAMMAR_ENABLE_CPPTRACE=0
                             XGRAMMAR_ENABLE_INTERNAL_CHECK=0 XGRAMMAR_LOG_CUSTOMIZE=1)
  target_compile_options(${name} PRIVATE -w)
  set_target_properties(${name} PROPERTIES CXX_STANDARD 17 EXPORT_COMPILE_COMMANDS OFF)
endforeach()

install(FILES ${xgrammar}/LICENSE ${xgrammar}/NOTICE ${xgrammar}/3rdparty/picojson/picojson.h
        DESTINATION share/tandem/licenses/xgrammar COMPONENT router)

tandem_library(tandem_grammar
  SOURCES child_process.cc compile_server.cc compiled_form.cc grammar_compiler.cc
          grammar_vocabulary.cc json_rules.cc mask_cache.cc message_socket.cc notation.cc
          parameters_to_ebnf.cc pattern_automaton.cc pattern_to_ebnf.cc regex_syntax.cc
          regex_to_ebnf.cc schema_grammar.cc schema_keywords.cc schema_numbers.cc schema_strings.cc
          schema_to_ebnf.cc string_lengths.cc structural_tag.cc xgrammar_adapter.cc
  DEPS tandem_runtime tandem_schema tandem_tokenizer)
target_link_libraries(tandem_grammar PRIVATE xgrammar nlohmann_json::nlohmann_json)
target_include_directories(tandem_grammar SYSTEM PRIVATE ${xgrammar}/cpp)
target_link_libraries(xgrammar INTERFACE $<LINK_ONLY:tandem_grammar>)  # For those functions.
