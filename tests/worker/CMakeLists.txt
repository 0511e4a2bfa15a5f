tandem_test(scheduler_test SOURCES scheduler_test.cc speculation_test.cc
  DEPS tandem_random_mixes tandem_scheduler tandem_tiny_engine)
