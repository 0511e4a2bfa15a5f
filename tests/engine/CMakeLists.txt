tandem_library(tandem_tiny_engine SOURCES tiny_engine.cc DEPS tandem_cpu tandem_engine)
tandem_library(tandem_random_mixes SOURCES random_mixes.cc DEPS tandem_engine GTest::gtest)
target_compile_definitions(tandem_random_mixes PRIVATE
  TANDEM_TINY_CONFIGS="${CMAKE_CURRENT_SOURCE_DIR}/configs")
tandem_test(engine_test SOURCES cache_groups_test.cc engine_test.cc weights_test.cc
  DEPS tandem_random_mixes tandem_tiny_engine)
