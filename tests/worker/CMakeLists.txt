tandem_test(scheduler_test SOURCES prompt_pacer_test.cc scheduler_test.cc speculation_test.cc
  DEPS tandem_random_mixes tandem_scheduler tandem_tiny_engine)
