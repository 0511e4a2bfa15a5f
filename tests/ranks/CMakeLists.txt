tandem_test(ranks_test SOURCES ranks_test.cc DEPS tandem_ranks tandem_tiny_engine)
