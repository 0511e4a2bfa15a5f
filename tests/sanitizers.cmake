# The options of a build with TANDEM_SANITIZE. The prebuilt libraries come from GCC and have no
# sanitizer, so their headers must keep their usual names and layouts.

add_compile_options(-O0 -gline-tables-only -fclang-abi-compat=17 -w)
# One vector target is enough: all have the same source, and each takes minutes to instrument.
add_compile_definitions(NDEBUG_SANITIZER HWY_COMPILE_ONLY_STATIC)
if(TANDEM_SANITIZE STREQUAL "address")
  set(sanitizers -fsanitize=address,undefined -fno-sanitize=vptr,function -fno-sanitize-recover=all)
elseif(TANDEM_SANITIZE STREQUAL "thread")
  set(sanitizers -fsanitize=thread)
else()
  message(FATAL_ERROR "TANDEM_SANITIZE is ${TANDEM_SANITIZE}; it must be address or thread")
endif()
add_compile_options(${sanitizers})
add_link_options(${sanitizers})

# Runs once every target exists.
function(tandem_tune_sanitized_targets)
  foreach(name xgrammar xgrammar_converters)
    target_compile_options(${name} PRIVATE -g0 -fno-sanitize=all)
  endforeach()
  if(NOT TANDEM_SANITIZE STREQUAL "address")
    return()
  endif()
  # These hold the parsers, whose branches guide the fuzzers.
  foreach(name engine files generation grammar http output sampling scheduler
               template tokenizer wire)
    target_compile_options(tandem_${name} PRIVATE -fsanitize=fuzzer-no-link)
  endforeach()
  # The tests spend their time in these.
  foreach(name cpu plain_backend sampling template)
    target_compile_options(tandem_${name} PRIVATE -O1)
  endforeach()
  set_source_files_properties(engine/checkpoint/synthetic.cc TARGET_DIRECTORY tandem_engine
                              PROPERTIES COMPILE_OPTIONS "-O1;-fno-sanitize=fuzzer-no-link")
endfunction()
cmake_language(DEFER CALL tandem_tune_sanitized_targets)
