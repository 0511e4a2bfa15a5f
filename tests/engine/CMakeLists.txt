tandem_library(tandem_tiny_engine SOURCES tiny_engine.cc DEPS tandem_cpu tandem_engine)
tandem_test(engine_test SOURCES engine_test.cc DEPS tandem_tiny_engine)
