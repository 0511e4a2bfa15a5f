add_subdirectory(text/tokenizer)
add_subdirectory(text/template)
add_subdirectory(cli)
