tandem_test(ranks_test SOURCES ranks_test.cc stages_test.cc
  DEPS tandem_random_mixes tandem_ranks tandem_scheduler tandem_tiny_engine)
