cmake_minimum_required(VERSION 3.25)
project(Continue LANGUAGES CXX)

if(NOT TARGET Tandem::engine)
  find_package(Tandem 0.1 CONFIG REQUIRED)
endif()
add_executable(continue_tokens continue_tokens.cc)
target_link_libraries(continue_tokens PRIVATE Tandem::cpu Tandem::engine Tandem::samplers)
