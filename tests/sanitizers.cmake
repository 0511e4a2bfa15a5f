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
